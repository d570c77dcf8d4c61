"""Recurrent replay distributed DQN (Kapturowski et al., 2019): DQN with memory, priorities and value rescaling."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.settings import LrSchedule
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import rescale_value, unscale_value
from rlpipe.model import DQN, CellName, DQNModelSettings
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.losses import next_q_value, q_learning_losses
from rlpipe.policy.memory import recall, row_mean
from rlpipe.policy.settings import (
    CollectSettings,
    EpsilonGreedySettings,
    OffPolicySettings,
    PriorityReplaySettings,
    QLearnSettings,
    SequenceSettings,
)
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.defaults import IfBudget, IfRecurrent, IfVectors
from rlpipe.utils.settings import Count, Fraction, NonNegative, Positive, PositiveCount, Size


class R2D2ModelSettings(DQNModelSettings):
    rnn: CellName = "lstm"


class R2D2LearnSettings(QLearnSettings, SequenceSettings):
    batch_size: Annotated[PositiveCount, IfVectors(128), IfRecurrent(16)] = 64
    learning_rate: Annotated[Positive, IfVectors(2e-3)] = 1e-3
    lr_schedule: Annotated[LrSchedule, IfBudget("linear")] = "constant"
    update_per_collect: Annotated[PositiveCount, IfVectors(6), IfRecurrent(2)] = 4
    burn_in: Count = 8
    target_theta: Fraction = 1.0
    """The fraction that the target network moves every `target_update_freq` updates. 1 is a copy."""


class R2D2CollectSettings(CollectSettings):
    n_sample: Annotated[PositiveCount, IfVectors(16)] = 8


class R2D2ReplaySettings(PriorityReplaySettings):
    alpha: NonNegative = Field(default=0.9, le=2)
    beta: Fraction = 0.6
    anneal_step: Count = 0


class R2D2OtherSettings(EpsilonGreedySettings):
    replay_buffer: R2D2ReplaySettings = Field(default_factory=R2D2ReplaySettings)


class R2D2Settings(OffPolicySettings):
    discount_factor: Fraction = 0.997
    nstep: Size = 5
    priority: bool = True
    model: R2D2ModelSettings = Field(default_factory=R2D2ModelSettings)
    learn: R2D2LearnSettings = Field(default_factory=R2D2LearnSettings)
    collect: R2D2CollectSettings = Field(default_factory=R2D2CollectSettings)
    other: R2D2OtherSettings = Field(default_factory=R2D2OtherSettings)


class R2D2Policy(Policy[R2D2Settings]):
    """R2D2 (Kapturowski et al., 2019). Its network gives Q-values as `rescale_value` compresses them."""

    names = ("r2d2",)
    Settings = R2D2Settings
    Model = DQN
    acting = EpsilonGreedy()
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_q = next_q_value(self.target_network, batch, self.model if self.settings.learn.double else None)
        return rescale_value(self.bootstrap(batch, unscale_value(next_q)))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = action_value(self.model(recall(self.model, batch)), batch.action), self.target(batch)
        loss, priorities = replay_loss(batch, q_learning_losses(q, target, huber=False), target - q)
        return loss, {"loss": loss, "q_value": row_mean(batch, unscale_value(q.detach())), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(self.settings.learn.target_update_freq, self.settings.learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return {name: unscale_value(values) for name, values in super().inspect(inputs).items()}
