"""Intrinsic rewards: training a reward model, and adding its bonus."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from rlpipe.compute.tensors import to_tensors
from rlpipe.compute.update import Metrics
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch
from rlpipe.data.columns import like
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Seeded
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.batches import agreed, valid_rows
from rlpipe.utils.distributed import sync_state
from rlpipe.utils.errors import UsageError


@runtime_checkable
class RewardModel(Protocol):
    """The interface of an intrinsic reward model, such as RND."""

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


def add_bonus(model: RewardModel, batch: Batch, rows: Batch) -> None:
    """Add the intrinsic reward to `batch.reward`. `rows` is the same batch, flattened."""
    bonus = model.bonus(to_tensors(rows, model.device))
    batch.reward = batch.reward + like(batch.reward, bonus).reshape(batch.reward.shape)


class reward_trainer(Seeded):
    """Trains a reward model on `ctx.trajectories`, and logs its metrics."""

    reads = ("trajectories",)
    purpose = "learn rewards"

    def __init__(self, cfg: Config | None, reward_model: RewardModel) -> None:
        self._model = as_reward_model(reward_model)
        self.uses, self.shared = Uses(cfg=cfg), {"reward_model": reward_model}

    def on_start(self, task: Task) -> None:
        sync_state(self._model)

    def __call__(self, ctx: OnlineRLContext) -> None:
        rows = valid_rows(to_tensors(self.trajectories(ctx).flatten(), self._model.device))
        if agreed(not len(rows)):
            return
        for metrics in self._model.learn(rows, self.rng):
            for name, value in metrics.items():
                current_task().log(name, float(value))


class reward_estimator(Bundled):
    """Adds intrinsic rewards to `ctx.trajectories`, for on-policy algorithms. Logged returns exclude them."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, reward_model: RewardModel) -> None:
        self._model = as_reward_model(reward_model)
        self.uses, self.shared = Uses(cfg=cfg), {"reward_model": reward_model}

    def __call__(self, ctx: OnlineRLContext) -> None:
        steps = self.trajectories(ctx)
        add_bonus(self._model, steps, steps.flatten())
