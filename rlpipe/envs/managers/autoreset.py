"""The reset convention of all managers, for arrays and for tensors.

An env resets in the step that ends its episode (same-step autoreset), and the final observation is kept. Where an env
can only reset in a step of its own, that step is marked as not valid.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlpipe.data.batch import tree_map
from rlpipe.envs.episode import Episode
from rlpipe.envs.infos import Columns
from rlpipe.envs.managers.step import Step

_DISABLED, _NEXT_STEP = AutoresetMode.DISABLED, AutoresetMode.NEXT_STEP  # looking a member up is slow for each step

Outcome = tuple[Any, Any, Any, Any, Any, dict[int, Episode], Columns]
"""What the envs gave in a step: `obs`, `reward`, `terminated`, `truncated`, `over`, `episodes` and `info`."""


class Autoreset(ABC):
    """Steps a batch of envs by that convention. A subclass says how its envs step and reset."""

    mode: AutoresetMode
    """What the envs do by themselves at an episode's end. With `DISABLED`, `_restart` resets them."""
    over: Any
    """Which envs' episodes ended in the last step."""
    _none_over: Any  # `_advance` may return this as `over`, which saves looking at each flag
    _obs: Any
    _valid: Any  # it stays an array if the mode turns out not to be next-step, so that all steps have the same fields

    def step(self, actions: Any) -> Step:
        obs, reward, terminated, truncated, over, episodes, info = self._advance(actions)
        if self.mode is _NEXT_STEP:
            self._valid = valid = ~self.over
            reward, terminated, truncated = reward * valid, terminated & valid, truncated | self.over
            over = over & valid
            info = {key: where(valid, values, values * np.nan) for key, values in info.items()}
        next_obs = obs
        if over is not self._none_over and self._may_have_ended(over):
            if self.mode is _DISABLED:
                obs = self._restart(over, obs)
            elif self.mode is _NEXT_STEP:  # the next action is ignored, so any valid observation will do
                obs = where(over, self._obs, obs)
            else:
                final = self._final_obs(over, truncated)
                next_obs = where(over, self._obs if final is None else final, obs)
        self._obs, self.over = obs, over
        return Step(next_obs, reward, terminated, truncated, obs, episodes, info, self._valid)

    def _begin(self, obs: Any, none_over: Any) -> None:
        """Note a reset of all envs. `none_over` has a false flag for each."""
        self._obs, self.over, self._none_over = obs, none_over, none_over
        self._valid = None

    def _may_have_ended(self, over: Any) -> bool:
        if type(over) is np.ndarray:
            return bool(np.count_nonzero(over))
        # Reading a tensor waits for its device. Only a partial reset, which waits anyway, is worth that.
        return self.mode is not _DISABLED or bool(over.any())

    @abstractmethod
    def _advance(self, actions: Any) -> Outcome:
        """Step every env."""

    @abstractmethod
    def _restart(self, over: Any, obs: Any) -> Any:
        """Reset these envs, and return a copy of `obs` with their first observations."""

    def _final_obs(self, over: Any, truncated: Any) -> Any:
        """For envs that have reset themselves, a batch with their final observations, or None if they gave none."""
        return None


def where(flags: Any, chosen: Any, others: Any) -> Any:
    """A copy of `others` with the flagged rows of `chosen`. Both are arrays, tensors or a `Batch` of tensors."""
    if type(others) is np.ndarray:
        mixed = others.copy()
        mixed[flags] = chosen[flags]
        return mixed
    return tree_map(lambda a, b: a.where(flags.view(-1, *[1] * (a.ndim - 1)), b), chosen, others)
