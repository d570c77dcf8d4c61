"""Reward normalisation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch
from rlpipe.functional.returns import episode_continues
from rlpipe.model.normalizer import RunningMoments
from rlpipe.policy.settings import PolicySettings

_LIMIT = 10.0


class RewardScale:
    """Divides rewards by the running standard deviation of each episode's discounted sum so far, and clips them.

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
        gamma, sums = self._settings.gamma, trajectories.reward.astype(np.float64)
        decay = gamma * episode_continues(trajectories.terminated, trajectories.truncated, trajectories.stream)
        sums[0] += [gamma * self._sums.pop(stream, 0.0) for stream in trajectories.stream[0].tolist()]
        for t in range(1, len(sums)):
            sums[t] += decay[t - 1] * sums[t - 1]
        going = ~(trajectories.terminated[-1] | trajectories.truncated[-1])
        self._sums.update(zip(trajectories.stream[-1, going].tolist(), sums[-1, going].tolist(), strict=True))
        self._moments.update(torch.from_numpy(sums).to(self._unit.device))
        self._unit.copy_((self._moments.var + 1e-8).sqrt())

    def state_dict(self) -> dict[str, Any]:
        return {"moments": self._moments.state_dict(), "unit": self._unit, "sums": list(self._sums.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments.load_state_dict(state["moments"])
        self._unit.copy_(state["unit"])
        self._sums = dict(state["sums"])
