"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016) and with quantiles (Dabney et al., 2018)."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.settings import LrSchedule
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import CLONE_TEMPERATURE, DQN, DQNModelSettings
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.losses import clone_kl, next_q_value, q_learning_losses
from rlpipe.policy.memory import recall, row_mean
from rlpipe.policy.settings import (
    CollectSettings,
    EpsilonGreedySettings,
    EpsilonSettings,
    OffPolicySettings,
    QLearnSettings,
    SequenceSettings,
    WarmUpSettings,
)
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.defaults import IfBudget, IfCloned, IfRecurrent, IfVectors
from rlpipe.utils.settings import Count, Fraction, NonNegative, Positive, PositiveCount, Rule


class DQNLearnSettings(QLearnSettings, SequenceSettings, WarmUpSettings):
    batch_size: Annotated[PositiveCount, IfVectors(128), IfRecurrent(16)] = 64
    learning_rate: Annotated[Positive, IfVectors(2e-3), IfCloned(3e-4)] = 1e-3
    lr_schedule: Annotated[LrSchedule, IfBudget("linear")] = "constant"
    update_per_collect: Annotated[PositiveCount, IfVectors(6), IfRecurrent(2)] = 4
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the TD error. With `model.num_quantiles` it is always the quantile Huber loss."""
    critic_warmup: Annotated[Count, IfCloned(2000)] = 0
    clone_weight: Annotated[NonNegative, IfCloned(1.0), Rule.FIXED] = 0.0
    """The weight of a penalty for acting otherwise than the weights that the run started with."""


class DQNCollectSettings(CollectSettings):
    n_sample: Annotated[PositiveCount, IfVectors(16)] = 8


class DQNEpsilonSettings(EpsilonSettings):
    start: Annotated[Fraction, IfCloned(0.05)] = 1.0


class DQNOtherSettings(EpsilonGreedySettings):
    eps: DQNEpsilonSettings = Field(default_factory=DQNEpsilonSettings)


class DQNSettings(OffPolicySettings):
    collect: DQNCollectSettings = Field(default_factory=DQNCollectSettings)
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DQNLearnSettings = Field(default_factory=DQNLearnSettings)
    other: DQNOtherSettings = Field(default_factory=DQNOtherSettings)


class DQNPolicy(Policy[DQNSettings]):
    """Deep Q-network (DQN; Mnih et al., 2015), with double, dueling and quantile (QR-DQN) options."""

    names = ("dqn",)
    Settings = DQNSettings
    Model = DQN
    acting = EpsilonGreedy()
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.target_network = TargetNetwork(self.model)
        self.clone = TargetNetwork(self.model) if self.settings.learn.get("clone_weight") else None  # it never follows
        self.update = UpdateStep(self.model, self.settings.learn)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        chooser = self.model if self.settings.learn.double else None
        return self.bootstrap(batch, next_q_value(self.target_network, batch, chooser))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        values = self.model(recall(self.model, batch))
        q, target = action_value(values, batch.action), self.target(batch)
        losses = q_learning_losses(q, target, huber=self.settings.learn.loss == "huber")
        if self.clone is not None:
            cloned = self.clone(recall(self.clone, batch))
            kl = clone_kl(cloned, values, batch, CLONE_TEMPERATURE)
            losses = losses + self.settings.learn.clone_weight * CLONE_TEMPERATURE * kl
        loss, priorities = replay_loss(batch, losses, target - q)
        return loss, {"loss": loss, "q_value": row_mean(batch, q.detach()), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics
