"""Reward normalisation."""

from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.functional.returns import episode_continues
from rlpipe.model.normalizer import RunningMoments
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.distributed import on_any_rank

_LIMIT = 10.0


class RewardScale:
    """Normalises rewards by the running standard deviation of the discounted return, and clips them.

    Stored rewards stay as they are and are scaled when learned from, so all of a batch have the same scale.
    """

    def __init__(self, settings: PolicySettings, device: torch.device) -> None:
        self._settings = settings
        self._moments = RunningMoments().to(device)
        self._unit = torch.ones((), device=device)
        self._sums: dict[int, float] = {}  # of the episode under way in each stream

    def __call__(self, reward: Tensor) -> Tensor:
        return (reward / self._unit).clamp(-_LIMIT, _LIMIT) if self._settings.reward_norm else reward

    def observe(self, trajectories: Batch) -> None:
        if not self._settings.reward_norm:
            return
        steps = to_arrays(trajectories.select("reward", "terminated", "truncated", "stream", "valid"))
        gamma, sums = self._settings.gamma, steps.reward.astype(np.float64)
        decay = gamma * episode_continues(steps.terminated, steps.truncated, steps.stream)
        sums[0] += gamma * np.array(list(map(self._sums.pop, steps.stream[0].tolist(), repeat(0.0))))
        for t in range(1, len(sums)):
            sums[t] += decay[t - 1] * sums[t - 1]
        going = ~(steps.terminated[-1] | steps.truncated[-1])
        self._sums.update(zip(steps.stream[-1, going].tolist(), sums[-1, going].tolist(), strict=True))
        if "valid" in steps:
            sums = sums[steps.valid]
            if on_any_rank(not sums.size):
                return
        self._moments.update(torch.from_numpy(sums).to(self._unit.device))
        self._unit.copy_((self._moments.var + 1e-8).sqrt())

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments.state_dict(), "unit": self._unit, "sums": list(self._sums.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments.load_state_dict(state["moments"])
        self._unit.copy_(state["unit"])
        self._sums = dict(state["sums"])
