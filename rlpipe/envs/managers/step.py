"""The result of stepping a manager's envs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlpipe.envs.episode import Episode
from rlpipe.envs.infos import Columns, join_columns
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError


class Step(NamedTuple):
    """One step of every env, with a row for each env, or for each agent. The envs never overwrite its arrays."""

    next_obs: Any
    """The observation after the action. At an episode's end, its true final observation."""
    reward: Array
    """The reward for the action."""
    terminated: Array
    """Whether the step reached a terminal state."""
    truncated: Array
    """Whether the episode was cut short, as by a time limit."""
    obs: Any
    """What to act on now: `next_obs`, or the first observation of a new episode."""
    episodes: dict[int, Episode]
    """The episodes that have just finished, by env index."""
    info: Columns
    """For each of `env.info_keys`, its value in this step's info, or NaN where the info lacked it."""
    valid: Array | None
    """Which rows are real transitions, and not an env's reset step or an absent agent. None if all always are."""


def join_steps(parts: Sequence[Step]) -> Step:
    """Concatenate the steps of consecutive groups of single envs."""
    next_obs, reward, terminated, truncated, obs, episodes, info, _ = zip(*parts, strict=True)
    joined = np.concatenate(next_obs)
    return Step(
        joined,
        np.concatenate(reward),
        np.concatenate(terminated),
        np.concatenate(truncated),
        joined if all(part.obs is part.next_obs for part in parts) else np.concatenate(obs),
        {index: episode for part in episodes for index, episode in part.items()},
        join_columns(info, list(map(len, reward))) if any(info) else {},
        None,
    )


class EnvsRestarted(RunError):
    """Raised by `step` when envs failed and were replaced, as `env.manager.max_restarts` allows.

    It is also raised after an evaluation has used the same simulator.

    Their actions gave no transition, and a made-up one would corrupt a target. So cut the streams of the envs
    `indices`, choose their actions anew from those rows of `obs`, and call `step` again. The other envs have
    taken their actions already: the second call ignores theirs, and returns their outcomes with the rest.
    """

    def __init__(self, indices: list[int], obs: Any) -> None:
        super().__init__(f"Envs {indices} were restarted, but the code that steps them does not catch EnvsRestarted")
        self.indices, self.obs = indices, obs
