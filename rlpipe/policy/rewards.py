"""Reward normalisation."""

import math
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.functional.returns import discounted_sum, episode_continues
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.distributed import get_world_size, totals

_LARGEST = 10.0  # scaled reward
_FEW_ENVS = 64  # up to which a Python loop over one step is quicker than NumPy

_Sums = tuple[float, float, float, float]
"""The count, the sum and the sum of squares of some discounted returns, and the largest reward in size."""


class RewardScale:
    """Divides rewards by a unit: the running standard deviation of the discounted return.

    The unit is at least a tenth of the largest reward. That bounds rare rewards, which clipping would make worth less
    than they are. Stored rewards stay raw and are scaled when learned from, so replay never holds a stale scale.
    """

    def __init__(self, settings: PolicySettings, device: torch.device) -> None:
        self._settings = settings
        self._unit = torch.ones((), device=device)
        self._learned_unit = torch.zeros((), device=device)  # 0 until an update has used this scale
        self._is_fixed = False
        self._powers = [0.0, 0.0, 0.0]  # the count, the sum and the sum of squares of the discounted returns
        self._peak = 0.0
        self._returns: dict[int, float] = {}  # of the episode under way in each stream

    def __call__(self, reward: Tensor) -> Tensor:
        if not self._settings.reward_norm:
            return reward
        self._learned_unit.copy_(self._unit)
        return reward / self._unit

    @property
    def critic_unit(self) -> float | None:
        """The reward that the critic counts as 1. It is None if no update has scaled a reward other than 0."""
        unit = float(self._learned_unit)
        return unit if unit and (self._peak or self._is_fixed) else None

    def fix(self, unit: float) -> None:
        """Keep `unit` from now on, since a trained critic counts in it."""
        self._is_fixed = True
        self._unit.fill_(unit)
        self._learned_unit.fill_(unit)

    def observe(self, trajectories: Batch) -> None:
        """Update the unit with a `[steps, envs]` rollout."""
        if self._is_fixed or not self._settings.reward_norm:
            return
        steps = [to_arrays(trajectories[name]) for name in ("reward", "terminated", "truncated", "stream")]
        valid = to_arrays(trajectories.get("valid"))
        is_short = valid is None and len(steps[0]) == 1 and steps[0].size <= _FEW_ENVS
        count, total, squares, peaks = totals(*(self._add_step(*steps) if is_short else self._add_steps(valid, *steps)))
        self._powers = [self._powers[0] + count, self._powers[1] + total, self._powers[2] + squares]
        self._peak = max(self._peak, peaks / get_world_size())
        if self._peak:
            count, total, squares = self._powers
            variance = max(squares / count - (total / count) ** 2, 0)
            self._unit.fill_(max(math.sqrt(variance), self._peak / _LARGEST))

    def state_dict(self) -> dict[str, Any]:
        return {
            "unit": self._unit,
            "learned_unit": self._learned_unit,
            "is_fixed": self._is_fixed,
            "powers": list(self._powers),
            "peak": self._peak,
            "sums": list(self._returns.items()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unit.copy_(state["unit"])
        self._learned_unit.copy_(state["learned_unit"])
        self._is_fixed, self._powers, self._peak = state["is_fixed"], list(state["powers"]), state["peak"]
        self._returns = dict(state["sums"])

    def _add_steps(self, valid: Any, reward: Any, terminated: Any, truncated: Any, stream: Any) -> _Sums:
        """Carry each episode's discounted return through a `[steps, envs]` rollout."""
        gamma, returns = self._settings.gamma, reward[::-1].astype(np.float64)  # `discounted_sum` runs backwards
        returns[-1] += gamma * np.array(list(map(self._returns.pop, stream[0].tolist(), repeat(0.0))))
        decay = np.zeros(returns.shape)
        decay[:-1] = gamma * episode_continues(terminated, truncated, stream)[:-1][::-1]
        returns = discounted_sum(returns, decay)
        going = ~(terminated[-1] | truncated[-1])
        self._returns.update(zip(stream[-1, going].tolist(), returns[0, going].tolist(), strict=True))
        if valid is not None:
            reward, returns = reward[valid], returns[valid[::-1]]
        returns = returns.ravel()
        return returns.size, float(returns.sum()), float(returns @ returns), float(abs(reward).max(initial=0))

    def _add_step(self, *step: Any) -> _Sums:
        """`_add_steps` for one step of a few envs, which replay's learners observe in every iteration."""
        gamma, total, squares, peak = self._settings.gamma, 0.0, 0.0, 0.0
        rows = list(zip(*[field.tolist()[0] for field in step], strict=True))
        for reward, terminated, truncated, stream in rows:
            value = reward + gamma * self._returns.pop(stream, 0.0)
            total, squares, peak = total + value, squares + value * value, max(peak, abs(reward))
            if not (terminated or truncated):
                self._returns[stream] = value
        return len(rows), total, squares, peak
