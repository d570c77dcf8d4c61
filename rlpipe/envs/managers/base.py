"""The interface of all env managers, and their one reset convention."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlpipe.data.batch import leaves, to_arrays
from rlpipe.envs.managers.player import MAX_HISTORY, Episode
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError
from rlpipe.utils.seeding import integer_seeds


class Step(NamedTuple):
    """One step of every env. Each is a real transition, unless the manager marks it. The arrays are the caller's."""

    next_obs: Any
    """What the action led to: at an episode's end, its true final observation."""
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

    Their actions led nowhere, and a made-up transition would corrupt a target. So cut the streams of the envs
    `indices`, choose their actions anew from those rows of `obs`, and call `step` again. The other envs have
    taken their actions already: the second call ignores theirs, and returns their outcomes with the rest.
    """

    def __init__(self, indices: list[int], obs: Any) -> None:
        super().__init__(f"Envs {indices} were restarted, but the code that steps them does not catch EnvsRestarted")
        self.indices, self.obs = indices, obs


class EnvManager(ABC):
    """Steps several envs together, resetting each as soon as its episode ends.

    Observations come out, and actions go in, in the network's form; the space codec is applied here.
    An action mask travels with its observation, and `description.inputs` takes the two apart.
    No env is made before the first use.
    """

    num_envs: int
    spare_cores: int | None = None
    """The cores that its worker processes leave free, if it has any workers."""
    seed_bits = 31
    """The size of the seeds that `seeds` draws. Many simulators take a signed 32-bit integer."""
    may_mark_rows = False
    """Set this before `reset` to accept steps that only reset an env, which some vector envs need for full speed."""
    valid: Any = None
    """With `may_mark_rows`, which envs' last step was a real transition. None if every step is."""
    may_give_tensors = False
    """Set this before `reset` to get an env's own tensors, and its episodes from `catch_up` and not with each step."""
    _steps = 0  # since `reset`, for error messages

    @property
    @abstractmethod
    def description(self) -> EnvDescription: ...

    def seeds(self, sequence: np.random.SeedSequence) -> list[int]:
        """Draw a seed for each env, for `reset`."""
        return integer_seeds(sequence, self.num_envs, self.seed_bits)

    def reset(self, seeds: Sequence[int]) -> Any:
        """Start a new episode in every env, each from its seed, and return the observations."""
        self._steps = 0
        return self._encode(self._reset(seeds))

    def step(self, actions: Array) -> Step:
        actions = actions if type(actions) is np.ndarray else to_arrays(actions)
        next_obs, reward, terminated, truncated, obs, episodes = self._step(self.description.actions.decode(actions))
        self._steps += 1
        if np.count_nonzero(np.isfinite(reward)) < reward.size:
            index = int(np.argmin(np.isfinite(reward)))
            raise RunError(
                f"Env {index} of {self.description.name}, at step {self._steps}, returned a reward that is NaN or "
                f"infinite: {reward[index]}. Fix the env, or wrap it to replace such values."
            )
        encoded = final = self._encode(obs)
        if obs is not next_obs:
            final = self._encode(next_obs, terminated)
        return Step(final, reward, terminated, truncated, encoded, episodes)

    def catch_up(self) -> list[Episode]:
        """Check the steps that gave tensors since the last call, and return their finished episodes."""
        return []

    def state_dict(self) -> list[Any] | None:
        """How each env got to where it is. Simulators do not survive pickling, so `replay` plays them there again."""
        return self.ask_players("history")

    def replay(self, state: list[Any] | None, obs: Any) -> str | None:
        """Bring the envs to where they showed `obs`, or else return why not. In that case, call `reset` next."""
        if state is None:
            return "a native vector env cannot be replayed"
        if len(state) != self.num_envs:
            return f"there were {len(state)} envs, and now there are {self.num_envs}"
        if None in state:
            return f"an episode had gone on for more than {MAX_HISTORY:,} steps"
        self.reset(range(self.num_envs))
        reached = self.ask_players("replay", [(history,) for history in state]) or [None]
        rows = np.zeros(self.num_envs, self.description.record_type)
        for index, raw in enumerate(reached):
            if raw is not None:
                rows[index] = raw
        pairs = zip(leaves(self.description.encode(rows)), leaves(obs), strict=False)
        if any(raw is None for raw in reached) or not all(np.array_equal(a, b) for (_, a), (_, b) in pairs):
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
                    f"Env {stuck[0]} of {description.name} gave an action mask that allows nothing, in an episode that "
                    "goes on. End the episode there, or allow an action that does nothing."
                )
            encoded.action_mask[stuck] = True  # no action is taken there, but a target may look for the best
        return encoded
