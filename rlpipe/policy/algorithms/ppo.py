"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.settings import LrSchedule
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import VAC, RunningMoments, VACSettings
from rlpipe.policy.acting import StochasticActor, actor_critic_outputs
from rlpipe.policy.actor_critic import estimate_advantages
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import minibatch_sequence_length, rollout_rows
from rlpipe.policy.constraints import ConstrainedSettings
from rlpipe.policy.proximal import (
    ProximalLearnSettings,
    adapt_value_scale,
    adopt_value_scale,
    explained_variance,
    normalize_targets,
    ppo_epochs,
    ppo_loss,
    with_kl_guard,
    with_metrics,
)
from rlpipe.policy.settings import OnPolicySettings, WarmUpSettings
from rlpipe.utils.defaults import IfBudget, IfCloned, IfDiscrete, IfGame, IfVectors
from rlpipe.utils.settings import Count, NonNegative, Positive, PositiveCount


class PPOLearnSettings(ProximalLearnSettings, WarmUpSettings):
    batch_size: Annotated[PositiveCount, IfVectors(128), IfGame(256)] = 64
    learning_rate: Annotated[Positive, IfVectors(1e-3), IfDiscrete(2e-3), IfCloned(3e-4)] = 3e-4
    lr_schedule: Annotated[LrSchedule, IfBudget("linear")] = "constant"
    entropy_weight: Annotated[NonNegative, IfDiscrete(0.01), IfGame(0.15)] = 0.0
    epoch_per_collect: Annotated[PositiveCount, IfGame(4)] = 10
    clip_schedule: Annotated[Literal["constant", "linear"], IfGame("linear")] = "constant"
    critic_warmup: Annotated[Count, IfCloned(10_000)] = 0


class PPOSettings(OnPolicySettings, ConstrainedSettings):
    recompute_adv: bool = True
    """Recompute values and advantages before each epoch (Andrychowicz et al., 2021)."""
    model: VACSettings = Field(default_factory=VACSettings)
    learn: PPOLearnSettings = Field(default_factory=PPOLearnSettings)


class PPOPolicy(Policy[PPOSettings]):
    """Proximal policy optimisation (PPO; Schulman et al., 2017), with the clipped surrogate loss and GAE."""

    names = ("ppo",)
    Settings: ClassVar[type[PPOSettings]] = PPOSettings
    Model = VAC
    acting = StochasticActor("log_prob", "value")
    on_policy = True
    skips_invalid_rows = True
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.state_size = getattr(self.model, "state_size", 0)
        minibatch_sequence_length(self.state_size, self.settings.learn)
        # The value scale is a buffer of the model, so that it is saved and sent with the weights.
        if not hasattr(self.model, "value_scale"):
            self.model.register_buffer("value_scale", torch.ones(()))
        self.update = UpdateStep(self.model, self.settings.learn)
        self.returns, self.rewards, self.least_value_scale = RunningMoments(), RunningMoments(), 1e-2

    @property
    def value_scale(self) -> Tensor:
        return self.model.get_buffer("value_scale")

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        outputs = super().explore(inputs, generator)
        return outputs | {"value": outputs["value"] * self.value_scale}

    def state_value(self, inputs: Batch) -> Tensor:
        return actor_critic_outputs(self.model, inputs)[1] * self.value_scale

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        distribution, value, _ = actor_critic_outputs(self.model, batch)
        return ppo_loss(distribution, value, batch, self.settings.learn)

    def guarded_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return with_kl_guard(*self.loss(batch), self.settings.learn.kl_guard)

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        if learn.value_norm:
            adapt_value_scale(self, data)

        def recompute() -> Batch:
            return self._rows(estimate_advantages(self, data, revalue=True))

        updates = ppo_epochs(
            partial(self.update, self.guarded_loss),
            self._rows(data),
            learn,
            self.remaining,
            rng,
            recompute=recompute if self.settings.recompute_adv else None,
            sequence_length=minibatch_sequence_length(self.state_size, learn),
        )
        yield from with_metrics(updates, explained_variance=explained_variance(data))

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        super().start_from(adopt_value_scale(self, weights))

    def _rows(self, rollout: Batch) -> Batch:
        """Flatten a rollout to the fields that the loss needs, with value targets and advantages normalised."""
        rows = rollout_rows(rollout, "obs", "action_mask", "action", "log_prob", "advantage", "value_target")
        return normalize_targets(rows, self.value_scale, self.settings.learn)
