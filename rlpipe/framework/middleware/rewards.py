"""Intrinsic rewards: training a reward model, and adding its bonus."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from rlpipe.compute.tensors import to_tensors
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.data.columns import like
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.runtime import current_task
from rlpipe.policy.batches import agreed, valid_rows
from rlpipe.utils.errors import UsageError


@runtime_checkable
class RewardModel(Protocol):
    """What `trainer`, `reward_estimator` and `OffPolicyLearner` need of a source of intrinsic rewards."""

    device: torch.device

    def learn(self, rows: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Learn from fresh transitions, as flat tensors, and yield the metrics of each update."""

    def bonus(self, batch: Batch) -> torch.Tensor:
        """What to add to each row's reward, as `[batch]`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def as_reward_model(model: object) -> RewardModel:
    if not isinstance(model, RewardModel):
        raise UsageError(f"Expected a reward model, such as rlpipe.reward_model.RndRewardModel, but got {model!r:.80}")
    return model


def train_reward_model(model: RewardModel, trajectories: Batch, rng: np.random.Generator) -> None:
    rows = valid_rows(to_tensors(trajectories.flatten(), model.device))
    for metrics in () if agreed(not len(rows)) else model.learn(rows, rng):
        for name, value in metrics.items():
            current_task().log(name, float(value))


def add_bonus(model: RewardModel, batch: Batch, rows: Batch) -> None:
    """`rows` is the batch, flat."""
    bonus = model.bonus(to_tensors(rows, model.device))
    batch.reward = batch.reward + like(batch.reward, bonus).reshape(batch.reward.shape)


class reward_estimator(Bundled):
    """Adds a reward model's bonus to `ctx.trajectories`, as an on-policy algorithm needs. Reported returns lack it."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, reward_model: RewardModel) -> None:
        super().__init__(cfg)
        self.reward_model = as_reward_model(reward_model)

    def __call__(self, ctx: OnlineRLContext) -> None:
        add_bonus(self.reward_model, steps := self.trajectories(ctx), steps.flatten())
