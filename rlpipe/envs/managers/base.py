"""The interface of all env managers."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rlpipe.data.batch import leaves, to_arrays
from rlpipe.data.columns import with_rows
from rlpipe.envs.attributes import ChangeLog, Request
from rlpipe.envs.episode import Episode
from rlpipe.envs.infos import Tally
from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.runner import MAX_HISTORY
from rlpipe.envs.managers.stacks import stacked_step
from rlpipe.envs.managers.step import Step
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.seeding import integer_seeds

SEED_BITS = 31
"""The size of an env's seed. Many simulators take a signed 32-bit integer."""
_CHANGES_PER_SWEEP = 1000


class EnvManager(EnvAccess):
    """A vectorised env: steps several envs together, and resets each as soon as its episode ends (autoreset).

    Observations come out, and actions go in, in the network's form; the space codec and frame stacking apply here.
    An action mask travels with its observation, and `description.inputs` takes the two apart.
    No env is made before the first use. A multi-agent env has a row for each agent, but its episodes go by env.
    """

    spare_cores: int | None = None
    """The cores that its worker processes leave free, if it has any workers."""

    def __init__(self, num_envs: int, options: EnvOptions | None) -> None:
        self.num_envs, self._options = num_envs, options or EnvOptions()
        self.changes = ChangeLog()
        self._tally = Tally(self._options.info_keys, num_envs)
        self._has_reset, self._steps = False, 0  # the steps since `reset`
        self._stacks: Any = None  # with `frame_stack`, the observations to act on now
        self.raw_obs: Any = None
        """The observations to act on now, as the envs gave them: rows of `description.record_type`."""

    @property
    def options(self) -> EnvOptions:
        """What is read from the envs. It is fixed for as long as they live."""
        return self._options

    @cached_property
    def description(self) -> EnvDescription:
        """The envs' id and spaces, with the codecs between those and a network."""
        return self._describe()

    @property
    def num_streams(self) -> int:
        """The number of rows in observations and actions: one per agent in each env."""
        return self.num_envs * self.description.streams

    def streams_of(self, indices: Iterable[int]) -> list[int]:
        """The rows that belong to these envs."""
        size = self.description.streams
        return [index * size + agent for index in indices for agent in range(size)]

    def seeds(self, sequence: np.random.SeedSequence) -> list[int]:
        """Draw a seed for each env, for `reset`."""
        return integer_seeds(sequence, self.num_envs, SEED_BITS)

    def reset(self, seeds: Sequence[int], *, tensors: bool = False) -> Any:
        """Start a new episode in every env, each from its seed, and return the observations.

        With `tensors`, a vector env that gives tensors is stepped on its device until the next `reset`. Its finished
        episodes then come from `fetch_episodes`, so that no step waits for the device.
        """
        if len(seeds) != self.num_envs:
            raise UsageError(f"reset takes a seed for each of the {self.num_envs} envs, but got {len(seeds)}")
        self._tally = Tally(self._options.info_keys, self.num_envs)
        self._has_reset, self._steps = True, 0
        self.changes.shift(None)
        self.raw_obs = self._reset(seeds, tensors)
        return self._start_stacks(self._encode(self.raw_obs))

    def step(self, actions: Array) -> Step:
        """Step every env with its row of `actions`. Envs whose episode ends are reset in the same call."""
        description = self.description
        actions = actions if type(actions) is np.ndarray else np.atleast_1d(to_arrays(actions))
        if len(actions) != self.num_envs * description.streams:
            raise UsageError(f"step takes {self.num_streams} rows of actions, but got shape {actions.shape}")
        return self.step_raw(description.actions.decode(actions))

    def step_raw(self, actions: Array) -> Step:
        """Like `step`, with the envs' own actions: rows of `description.action_type`."""
        description = self.description
        next_obs, reward, terminated, truncated, obs, episodes, info, valid = self._step(actions)
        self.raw_obs = obs
        self._steps += 1
        if np.count_nonzero(np.isfinite(reward)) < reward.size:
            index = int(np.argmin(np.isfinite(reward)))
            raise RunError(
                f"Env {index} of {description.name}, at step {self._steps}, returned a reward that is NaN or "
                f"infinite: {reward[index]}. Fix the env, or wrap it to replace such values."
            )
        if info:
            episodes = self._tally.add(info, episodes)
            info = {key: info[key].repeat(description.streams) for key in self._options.info_keys}
        reward, terminated, truncated, valid = description.outcomes(next_obs, reward, terminated, truncated, valid)
        encoded = final = self._encode(obs)
        if obs is not next_obs:
            final = self._encode(next_obs, terminated)
        return self._stacked(Step(final, reward, terminated, truncated, encoded, episodes, info, valid))

    def fetch_episodes(self) -> list[Episode]:
        """Check the steps that gave tensors since the last call, and return the episodes that they finished."""
        return []

    def is_free(self, max_steps: int) -> bool:
        """Whether a `reset` now would leave another manager of the same simulator a whole episode in each env.

        An episode of `max_steps` counts as whole.
        """
        return True

    def episode_so_far(self, index: int) -> Episode:
        """The score, length and info of the episode that is under way in one env."""
        score, length, info = self._running_episode(index)
        return Episode(score, length, {**self._tally.info_of(index), **info})

    def submit(self, request: Request) -> list[Any]:
        request.after_reset |= self._has_reset
        self._check_name(request)
        if request.kind == "get":
            return self._serve(request)
        if not request.is_data:
            raise UsageError(
                f"What was passed to the envs' {request.name} cannot be saved or sent to collectors, so a resume would "
                "lose it. Pass numbers, text, lists, dicts, arrays or tensors, and have the env build any object"
            )
        request = replace(request, number=self.changes.count + 1, step=self._steps)
        answers = self._serve(request)  # before it is logged, or a worker that is restarted now would apply it twice
        self.changes.add(request)
        if request.number % _CHANGES_PER_SWEEP == 0:
            self.changes.forget_overwritten(self._steps - MAX_HISTORY if self._has_reset else 1)
        return answers

    def state_dict(self) -> dict[str, Any]:
        """Each env's actions in its episode, and the attribute changes. Simulators cannot be saved, only replayed."""
        histories = self.ask_runners("history") if self._has_reset else None
        if histories:
            size = self.description.action_type.itemsize
            longest = max((len(each["actions"]) // size for each in histories if each), default=0)
            self.changes.forget_overwritten(self._steps - longest)
        else:
            self.changes.forget_overwritten(self._steps + 1)
        changes = {"requests": self.changes.since(0), "count": self.changes.count, "steps": self._steps}
        return {"envs": histories, "manager": {**changes, "tally": vars(self._tally)}}

    def replay(self, state: Mapping[str, Any], obs: Any) -> str | None:
        """Bring the envs back to a `state_dict`, at which they gave `obs`.

        Return None, or the reason for failure, after which call `reset`. Either way they get the attribute changes.
        """
        own = state["manager"]
        saved = ChangeLog()
        if own:
            saved.requests, saved.count = own["requests"], own["count"]
            saved.shift(own["steps"])
        problem = self._replay(state["envs"], obs, saved.requests)
        if own and not problem and own["tally"]["reductions"] == self._tally.reductions:
            vars(self._tally).update(own["tally"])
        if saved.count:
            self.changes.requests, self.changes.count = saved.requests, saved.count
            self._make_changes()
        return problem

    def reopen(self, options: EnvOptions) -> None:
        """Use other options. Any envs that were made with the old ones are closed, and the next use makes new ones."""
        if options != self._options:
            self.close()
            self._options, self._has_reset = options, False
            vars(self).pop("description", None)

    def ask_runners(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any] | None:
        """Call a method of each env's `EnvRunner`, with a tuple of arguments for each. None for a vector env."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Close the envs. A later use makes new ones."""

    @abstractmethod
    def _describe(self) -> EnvDescription: ...

    @abstractmethod
    def _reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        """Like `reset`, with the envs' own observations."""

    @abstractmethod
    def _step(self, actions: Array) -> Step:
        """Like `step`, with the envs' own actions and observations, and a row for each env."""

    def _running_episode(self, index: int) -> Episode:
        episodes: Any = self.ask_runners("episode")
        return Episode(*episodes[index])

    def _serve(self, request: Request) -> list[Any]:
        """Send a request to the envs that it names, and return their answers."""
        answers: Any = self.ask_runners("serve", [(index, request) for index in range(self.num_envs)])
        return [answers[index] for index in request.indices or range(self.num_envs)]

    def _make_changes(self) -> None:
        """Apply to each env the attribute changes that it has missed."""
        self.ask_runners("catch_up", [(index, self.changes.requests) for index in range(self.num_envs)])

    def _check_name(self, request: Request) -> None:
        """Refuse a request for an attribute or a method that an env lacks."""
        is_call = request.kind == "call"
        found = self._serve(replace(request, kind="has_method" if is_call else "has", args=(), kwargs={}, number=0))
        if all(found):
            return
        indices, name = request.indices or range(self.num_envs), self.description.name
        index = indices[found.index(False)]
        problem = f"Env {index} of {name} lacks" if any(found) else f"No env of {name} has"
        raise UsageError(
            f"{problem} {'a method' if is_call else 'an attribute'} {request.name!r}; "
            "check the name, and define it in the env's class or its __init__"
        )

    def _replay(self, histories: list[Any] | None, obs: Any, changes: list[Request]) -> str | None:
        if histories is None:
            return "a native vector env cannot be replayed"
        if not all(self.ask_runners("is_replayable") or ()):
            return f"{self.description.name} has replayable = False"
        if len(histories) != self.num_envs:
            return f"there were {len(histories)} envs, and now there are {self.num_envs}"
        if None in histories:
            return f"an episode had gone on for more than {MAX_HISTORY:,} steps, or its worker had just been restarted"
        self.reset(range(self.num_envs))
        reached = self.ask_runners("replay", [(history, index, changes) for index, history in enumerate(histories)])
        stack, problem = self.description.stack, "does not repeat itself given its np_random and the same actions"
        if reached is None or any(raw is None for raw in reached):
            return f"{self.description.name} {problem}"
        self.raw_obs = np.zeros(self.num_envs, self.description.record_type)
        for index, observation in enumerate(reached):
            self.raw_obs[index] = observation
        if not self._are_same(self.raw_obs, stack.newest(obs) if stack else obs):
            return f"{self.description.name} {problem}"
        self._stacks = obs if stack else None
        return None

    def _start_stacks(self, obs: Any, indices: list[int] | None = None) -> Any:
        """Return what to act on, given encoded observations that begin an episode in all envs, or in `indices`."""
        if (stack := self.description.stack) is None:
            return obs
        first = stack.first(obs)
        self._stacks = first if indices is None else with_rows(self._stacks, first, indices)
        return self._stacks

    def _stacked(self, step: Step) -> Step:
        if stack := self.description.stack:
            step = stacked_step(stack, self._stacks, step)
            self._stacks = step.obs
        return step

    def _are_same(self, rows: Array, encoded: Any) -> bool:
        """Whether each env's own observation encodes to its row of `encoded`, which a device has kept as float32."""
        pairs = zip(leaves(self.description.encode(rows)), leaves(encoded), strict=False)
        return all(np.array_equal(a.astype(b.dtype), b) for (_, a), (_, b) in pairs)

    def _encode(self, rows: Any, terminated: Array | None = None) -> Any:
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
