"""The temperature of maximum-entropy RL."""

import math
from typing import Annotated, cast

import torch
from torch import Tensor, nn

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.policy.settings import TwinCriticLearnSettings
from rlpipe.utils.settings import Number, Positive, Rule


class SoftLearnSettings(TwinCriticLearnSettings):
    """`policy.learn` of an algorithm with an entropy bonus and a `Temperature`."""

    learning_rate: Positive = 3e-4
    alpha: Positive = 0.01
    """The entropy temperature, which weighs entropy against scaled reward. With `auto_alpha`, its initial value."""
    auto_alpha: bool = True
    """Learn the temperature, so that the policy's entropy tends to `target_entropy`."""
    target_entropy: Number | None = None
    """The entropy `auto_alpha` aims for. Left out, minus the action dimensions, or half a uniform policy's entropy."""
    learning_rate_alpha: Annotated[Positive | None, Rule.TRAINING_ONLY] = None
    """The temperature's learning rate. Left out, it is `learning_rate`."""


class Temperature(nn.Module):
    """SAC's entropy temperature (alpha), learned as in Haarnoja et al. (2018). It needs its own `UpdateStep`."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(math.log(alpha)))

    @property
    def alpha(self) -> Tensor:
        """The current temperature, without gradients."""
        return self.log.detach().exp()

    def follow_setting(self, learn: SoftLearnSettings) -> None:
        """Set the temperature to `learn.alpha` unless `auto_alpha` is on. Call this before each update."""
        if not learn.auto_alpha:
            self.log.detach().fill_(math.log(learn.alpha))

    def adapt(
        self, update: UpdateStep, learn: SoftLearnSettings, entropy: Tensor, default_target: Tensor | float
    ) -> None:
        """With `auto_alpha`, lower the temperature if `entropy` is above its target, and raise it if below."""
        if learn.auto_alpha:
            target = default_target if learn.target_entropy is None else learn.target_entropy
            update(self._loss, Batch(excess_entropy=entropy - target))

    def _loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return cast(Tensor, self.log * batch.excess_entropy), {}
