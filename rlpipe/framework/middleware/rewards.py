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
    """The interface of an intrinsic reward model, such as RND, for `trainer`, `reward_estimator` and the learner."""

    device: torch.device
    """The device to which batches are moved for `learn` and `bonus`."""

    def learn(self, rows: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Learn from fresh transitions, as flat tensors, and yield the metrics of each update."""

    def bonus(self, batch: Batch) -> torch.Tensor:
        """Return the intrinsic reward to add to each transition's reward, as `[batch]`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the model's state, for a snapshot."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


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
    """Add the intrinsic reward to `batch.reward`. `rows` is the same batch, flattened."""
    bonus = model.bonus(to_tensors(rows, model.device))
    batch.reward = batch.reward + like(batch.reward, bonus).reshape(batch.reward.shape)


class reward_estimator(Bundled):
    """Adds intrinsic rewards to `ctx.trajectories`, for on-policy algorithms. Logged returns exclude them."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, reward_model: RewardModel) -> None:
        super().__init__(cfg)
        self.reward_model = as_reward_model(reward_model)

    def __call__(self, ctx: OnlineRLContext) -> None:
        add_bonus(self.reward_model, steps := self.trajectories(ctx), steps.flatten())
