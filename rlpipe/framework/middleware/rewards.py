"""Training a reward model, and applying its rewards."""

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
    """The interface of a reward model, such as RND or GAIL.

    It may also have `start(env)`, which gets the `EnvDescription` before anything else is called; `replaces_reward`, if
    its bonus is the whole reward; and `averages_gradients`, if it stays the same on all DDP ranks by itself.
    """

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
        needed = "device", "learn", "bonus", "state_dict", "load_state_dict"
        raise UsageError(
            f"Expected a reward model, such as rlpipe.reward_model.RndRewardModel, but got {model!r:.80}, which lacks "
            + ", ".join(name for name in needed if not hasattr(model, name))
        )
    return model


def add_bonus(model: RewardModel, batch: Batch, rows: Batch) -> None:
    """Add the model's reward to `batch.reward`, or replace that. `rows` is the same batch, flattened."""
    bonus = model.bonus(to_tensors(rows, model.device))
    if getattr(bonus, "shape", None) != rows.reward.shape:
        found = list(bonus.shape) if hasattr(bonus, "shape") else f"a {type(bonus).__name__}"
        raise UsageError(f"{type(model).__name__}.bonus should return a tensor of shape {[len(rows)]}, not {found}")
    bonus = like(batch.reward, bonus).reshape(batch.reward.shape)
    batch.reward = bonus if getattr(model, "replaces_reward", False) else batch.reward + bonus


class reward_trainer(Seeded):
    """Trains a reward model on `ctx.trajectories`, and logs its metrics."""

    reads = ("trajectories",)
    purpose = "learn rewards"

    def __init__(self, cfg: Config | None, reward_model: RewardModel) -> None:
        self._model = as_reward_model(reward_model)
        self.uses, self.shared = Uses(cfg=cfg), {"reward_model": reward_model}

    def on_start(self, task: Task) -> None:
        if start := getattr(self._model, "start", None):
            start(task.setup.description)
        sync_state(self._model)

    def __call__(self, ctx: OnlineRLContext) -> None:
        rows = valid_rows(to_tensors(self.trajectories(ctx).flatten(), self._model.device))
        if agreed(not len(rows)):
            return
        for metrics in self._model.learn(rows, self.rng):
            for name, value in metrics.items():
                current_task().log(name, float(value))
        if not getattr(self._model, "averages_gradients", False):
            sync_state(self._model)


class reward_estimator(Bundled):
    """Applies a reward model to `ctx.trajectories`, for on-policy algorithms. Logged returns exclude them."""

    reads = ("trajectories",)

    def __init__(self, cfg: Config, reward_model: RewardModel) -> None:
        self._model = as_reward_model(reward_model)
        self.uses, self.shared = Uses(cfg=cfg), {"reward_model": reward_model}

    def __call__(self, ctx: OnlineRLContext) -> None:
        steps = self.trajectories(ctx)
        add_bonus(self._model, steps, steps.flatten())
