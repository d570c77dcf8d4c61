"""Reward normalisation."""

import math
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.functional.returns import episode_continues
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.distributed import get_world_size, totals

_LARGEST = 10.0  # scaled reward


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
        steps = to_arrays(trajectories.select("reward", "terminated", "truncated", "stream", "valid"))
        reward, returns = steps.reward, self._discounted_returns(steps)
        if "valid" in steps:
            reward, returns = reward[steps.valid], returns[steps.valid]
        returns = returns.ravel()
        *powers, peaks = totals(returns.size, returns.sum(), returns @ returns, np.abs(reward).max(initial=0))
        self._powers = [old + float(new) for old, new in zip(self._powers, powers, strict=True)]
        self._peak = max(self._peak, float(peaks) / get_world_size())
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

    def _discounted_returns(self, steps: Batch) -> Any:
        """The discounted sum of each episode's rewards so far, as `[steps, envs]`."""
        gamma, returns = self._settings.gamma, steps.reward.astype(np.float64)
        returns[0] += gamma * np.array(list(map(self._returns.pop, steps.stream[0].tolist(), repeat(0.0))))
        if len(returns) > 1:
            decay = gamma * episode_continues(steps.terminated, steps.truncated, steps.stream)
            for t in range(1, len(returns)):
                returns[t] += decay[t - 1] * returns[t - 1]
        going = ~(steps.terminated[-1] | steps.truncated[-1])
        self._returns.update(zip(steps.stream[-1, going].tolist(), returns[-1, going].tolist(), strict=True))
        return returns
