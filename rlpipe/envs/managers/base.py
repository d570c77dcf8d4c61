"""The interface of all env managers, and their one reset convention."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rlpipe.data.batch import Batch, leaves, to_arrays
from rlpipe.envs.attributes import ChangeLog, Request
from rlpipe.envs.episode import Episode
from rlpipe.envs.infos import Columns, Reduction, Tally
from rlpipe.envs.managers.player import MAX_HISTORY
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.seeding import integer_seeds

log = logging.getLogger(__name__)

Indices = int | Iterable[int] | None

_CHANGES_PER_SWEEP = 1000


class Step(NamedTuple):
    """One step of every env. Each row is a real transition unless `valid` says not. The caller owns the arrays."""

    next_obs: Any
    """The observation after the action. At an episode's end, its true final observation."""
    reward: Array
    terminated: Array
    truncated: Array
    obs: Any
    """What to act on now: `next_obs`, or the first observation of a new episode."""
    episodes: dict[int, Episode]
    """The episodes that have just finished, by env index."""


def join_steps(parts: Sequence[Step]) -> Step:
    """One step of all envs, from those of consecutive groups of them."""
    next_obs, reward, terminated, truncated, obs, episodes = zip(*parts, strict=True)
    joined = np.concatenate(next_obs)
    return Step(
        joined,
        np.concatenate(reward),
        np.concatenate(terminated),
        np.concatenate(truncated),
        joined if all(part.obs is part.next_obs for part in parts) else np.concatenate(obs),
        {index: episode for part in episodes for index, episode in part.items()},
    )


class EnvsRestarted(RunError):
    """Raised by `step` when envs failed and were replaced, as `env.manager.max_restarts` allows.

    Their actions gave no transition, and a made-up one would corrupt a target. So cut the streams of the envs
    `indices`, choose their actions anew from those rows of `obs`, and call `step` again. The other envs have
    taken their actions already: the second call ignores theirs, and returns their outcomes with the rest.
    """

    def __init__(self, indices: list[int], obs: Any) -> None:
        super().__init__(f"Envs {indices} were restarted, but the code that steps them does not catch EnvsRestarted")
        self.indices, self.obs = indices, obs


class _Loan(NamedTuple):
    lender: int
    wait: Callable[[], object]
    queued: list[Request]


class EnvManager(ABC):
    """A vectorised env: steps several envs together, and resets each as soon as its episode ends (autoreset).

    Observations come out, and actions go in, in the network's form; the space codec is applied here.
    An action mask travels with its observation, and `description.inputs` takes the two apart.
    No env is made before the first use. A multi-agent env has a row for each agent, but its episodes go by env.
    """

    num_envs: int
    """The number of envs."""
    spare_cores: int | None = None
    """The cores that its worker processes leave free, if it has any workers."""
    seed_bits = 31
    """The size of the seeds that `seeds` draws. Many simulators take a signed 32-bit integer."""
    may_mark_rows = False
    """Set this before `reset` to allow reset-only steps, flagged in `valid`. Some vector envs need it for speed."""
    valid: Any = None
    """With `may_mark_rows`, which envs' last step was a real transition. None if every step is."""
    may_give_tensors = False
    """Set this before `reset` to get an env's own tensors, and its episodes from `catch_up` and not with each step."""
    reads_mask_method = True
    """Whether an env's `action_masks()` counts. Set this before any other use."""
    reads_state = False
    """Whether a multi-agent env's observations come with its global state. Set this before any other use."""
    team_reward: Array | None = None
    """For a multi-agent env, the last step's share of each env's return."""
    info_keys: Mapping[str, Reduction] = MappingProxyType({})
    """Set this before `reset` to have these keys of `info` read at each step, and reduced over each episode."""
    is_idle = False
    """Whether these envs only stand in for those that other nodes step."""
    _loan: _Loan | None = None
    _has_reset = False
    _steps = 0  # since `reset`
    _columns: Columns = {}  # noqa: RUF012 (it is only ever replaced)

    @property
    @abstractmethod
    def description(self) -> EnvDescription: ...

    @property
    def num_streams(self) -> int:
        """The number of rows in observations and actions: one per agent in each env."""
        return self.num_envs * self.description.streams

    def streams_of(self, indices: Iterable[int]) -> list[int]:
        size = self.description.streams
        return [index * size + agent for index in indices for agent in range(size)]

    def configure(self, settings: EnvSettings) -> None:
        """Follow the config's `env` section in what does not concern making an env."""
        self.seed_bits, self.info_keys = settings.seed_bits, settings.info_keys
        self.reads_mask_method = settings.mask_method and not settings.compat_0_1

    def seeds(self, sequence: np.random.SeedSequence) -> list[int]:
        """Draw a seed for each env, for `reset`."""
        return integer_seeds(sequence, self.num_envs, self.seed_bits)

    def reset(self, seeds: Sequence[int]) -> Any:
        """Start a new episode in every env, each from its seed, and return the observations."""
        self._begin()
        return self._encode(self._reset(seeds))

    def step(self, actions: Array) -> Step:
        """Step every env with its row of `actions`. Envs whose episode ends are reset in the same call."""
        actions = actions if type(actions) is np.ndarray else to_arrays(actions)
        next_obs, reward, terminated, truncated, obs, episodes = self._step(self.description.actions.decode(actions))
        self._steps += 1
        if np.count_nonzero(np.isfinite(reward)) < reward.size:
            index = int(np.argmin(np.isfinite(reward)))
            raise RunError(
                f"Env {index} of {self.description.name}, at step {self._steps}, returned a reward that is NaN or "
                f"infinite: {reward[index]}. Fix the env, or wrap it to replace such values."
            )
        if self._columns:
            episodes = self._tally.add(self._columns, episodes)
        if isinstance(self.description, TeamDescription):
            self.team_reward = reward
            reward, terminated, truncated, self.valid = self.description.outcomes(next_obs)
        encoded = final = self._encode(obs)
        if obs is not next_obs:
            final = self._encode(next_obs, terminated)
        return Step(final, reward, terminated, truncated, encoded, episodes)

    @property
    def info(self) -> Batch:
        """The last step's value of each of `info_keys` in each env, or NaN where its info lacked the key."""
        info = Batch({key: self._columns[key] for key in self.info_keys})
        return info if (size := self.description.streams) == 1 else info.map(lambda column: column.repeat(size))

    def info_so_far(self, index: int) -> dict[str, float]:
        """Each of `info_keys` reduced over that env's unfinished episode, and in a multi-agent env each return."""
        is_team = isinstance(self.description, TeamDescription)
        return self._tally.info_of(index) | (self.get_attr("returns_by_agent", [index])[0] if is_team else {})

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        """Return an attribute of each env, or of those in `indices`, looking through all wrappers."""
        return self.submit(Request("get", name, indices=self._indices(indices)))

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute that the envs have. It is set again after a resume, and in a restarted worker."""
        self.submit(Request("set", name, (value,), indices=self._indices(indices)))

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, and return the results. It is called again after a resume, as `set_attr` is."""
        return self.submit(Request("call", name, args, kwargs, self._indices(indices)))

    def lend(self, wait: Callable[[], object]) -> None:
        """Another thread steps the envs until `wait` returns. This thread's requests take effect after that."""
        self._loan = _Loan(threading.get_ident(), wait, [])

    def take_back(self) -> None:
        if loan := self._loan:
            loan.wait()
            self._loan = None
            for request in loan.queued:
                self.submit(request)

    def submit(self, request: Request) -> list[Any]:
        if (loan := self._loan) and loan.lender == threading.get_ident():
            if request.kind == "set":
                loan.queued.append(request.copy())
                return []
            self.take_back()
        request.after_reset |= self._has_reset or self.is_idle
        found = self._serve(replace(request, kind="has", args=(True,) * (request.kind == "call"), kwargs={}, number=0))
        if not all(found):
            what = f"{'a method' if request.kind == 'call' else 'an attribute'} {request.name!r}"
            index = (request.indices or range(self.num_envs))[found.index(False)]
            problem = (
                f"Env {index} of {self.description.name} lacks"
                if any(found)
                else f"No env of {self.description.name} has"
            )
            raise UsageError(f"{problem} {what}; check the name, and define it in the env's class or its __init__")
        if self.is_idle and request.kind != "set":
            _warn_of_idle_envs()
        if request.kind == "get":
            return self._serve(request)
        request = self.changes.add(request, self._steps)
        if request.number % _CHANGES_PER_SWEEP == 0:
            self.changes.forget_overwritten(1 if self.is_idle else self._steps - MAX_HISTORY)
        try:
            return self._serve(request)
        except BaseException:
            self.changes.requests.pop()
            raise

    @cached_property
    def changes(self) -> ChangeLog:
        return ChangeLog()

    def catch_up(self) -> list[Episode]:
        """Check the steps that gave tensors since the last call, and return their finished episodes."""
        return []

    def state_dict(self) -> list[Any] | None:
        """Each env's action history. Simulators cannot be pickled, so `replay` restores them by replaying it."""
        return self.ask_players("history")

    def own_state(self, histories: list[Any] | None = None) -> dict[str, Any]:
        """The manager's own state: attribute changes and info totals. `histories` is the result of `state_dict`."""
        size = self.description.action_type.itemsize
        longest = max((len(each["actions"]) // size for each in histories or () if each), default=0)
        self.changes.forget_overwritten(self._steps - longest if histories else self._steps + 1)
        changes = {"requests": self.changes.since(0), "count": self.changes.count, "steps": self._steps}
        return {**changes, "tally": vars(self._tally)}

    def replay(self, state: list[Any] | None, obs: Any, own: Mapping[str, Any] | None = None) -> str | None:
        """Replay the envs to the saved `obs`. Return None, or the reason for failure, after which call `reset`.

        Either way they get the changes in `own`, which is from `own_state`.
        """
        changes = ChangeLog()
        if own:
            changes.requests, changes.count = own["requests"], own["count"]
            changes.shift(own["steps"])
        problem = self._replay(state, obs, changes.requests)
        if own and not problem and own["tally"]["reductions"] == self._tally.reductions:
            vars(self._tally).update(own["tally"])
        if changes.count:
            self.changes = changes
            self._make_changes()
        return problem

    def _replay(self, state: list[Any] | None, obs: Any, changes: list[Request]) -> str | None:
        if state is None:
            return "a native vector env cannot be replayed"
        if len(state) != self.num_envs:
            return f"there were {len(state)} envs, and now there are {self.num_envs}"
        if None in state:
            return f"an episode had gone on for more than {MAX_HISTORY:,} steps"
        self.reset(range(self.num_envs))
        reached = self.ask_players("replay", [(history, index, changes) for index, history in enumerate(state)]) or [
            None
        ]
        rows = np.zeros(self.num_envs, self.description.record_type)
        for index, raw in enumerate(reached):
            if raw is not None:
                rows[index] = raw
        pairs = zip(leaves(self.description.encode(rows)), leaves(obs), strict=False)
        same = all(np.array_equal(a.astype(b.dtype), b) for (_, a), (_, b) in pairs)  # a device keeps float32
        if any(raw is None for raw in reached) or not same:
            return f"{self.description.name} does not repeat itself given its np_random and the same actions"
        return None

    def ask_players(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any] | None:
        """Call a method of each env's `Player`, with one tuple of arguments for each. None if there are no players."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Close the envs. A later use makes new ones."""

    @abstractmethod
    def _reset(self, seeds: Sequence[int]) -> Array: ...

    @abstractmethod
    def _step(self, actions: Array) -> Step:
        """Like `step`, with the envs' own actions and observations."""

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.info_keys, self.num_envs)

    def _begin(self) -> None:
        self._steps, self._tally = 0, Tally(self.info_keys, self.num_envs)
        self._has_reset = True
        self.changes.shift(None)

    def _serve(self, request: Request) -> list[Any]:
        """Send a request to the envs that it names, and return their answers."""
        answers = self.ask_players("serve", [(index, request) for index in range(self.num_envs)])
        if answers is None:
            raise UsageError(f"{type(self).__name__} gives no access to its envs' attributes")
        return [answers[index] for index in request.indices or range(self.num_envs)]

    def _make_changes(self) -> None:
        """Apply to each env the attribute changes that it has missed."""
        self.ask_players("catch_up", [(index, self.changes.requests) for index in range(self.num_envs)])

    def _indices(self, indices: Indices) -> list[int] | None:
        if indices is None:
            return None
        listed = np.ravel(indices if isinstance(indices, int | np.integer) else list(indices)).tolist()
        if not listed or not all(type(index) is int and 0 <= index < self.num_envs for index in listed):
            raise UsageError(f"indices is {indices!r}, but the envs are numbered from 0 to {self.num_envs - 1}")
        return list(listed)

    def _encode(self, rows: Array, terminated: Array | None = None) -> Any:
        """Check and encode observations. `terminated` comes with those that may be an episode's last."""
        description = self.description
        try:
            description.check_values(rows, terminated)
        except Misfit as misfit:
            raise RunError(misfit.report(f"Env {misfit.row} of {description.name}", self._steps)) from None
        encoded = description.encode(rows)
        if description.masked and len(stuck := description.stuck(encoded)):
            if terminated is None:
                raise RunError(
                    f"Env {stuck[0] // description.streams} of {description.name} gave an action mask that allows "
                    "nothing, in an episode that goes on. End the episode there, or allow an action that does nothing."
                )
            encoded.action_mask[stuck] = True  # no action is taken there, but a target may look for the best
        return encoded


@cache
def _warn_of_idle_envs() -> None:
    log.warning(
        "On a learner, get_attr and call return the values of idle copies of the collectors' envs. "
        "To read what the real ones do, put it in their info, and name it in env.info_keys"
    )
