"""Recurrent replay distributed DQN (Kapturowski et al., 2019): DQN with memory, priorities and value rescaling."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics
from rlpipe.data import Batch
from rlpipe.functional import rescale_value, unscale_value
from rlpipe.model import CellName, DQNModelSettings
from rlpipe.policy.algorithms.dqn import DQNLearnSettings, DQNPolicy, DQNSettings
from rlpipe.policy.losses import next_q_value
from rlpipe.policy.settings import EpsilonGreedySettings, PriorityReplaySettings
from rlpipe.utils.settings import Count, Fraction, NonNegative, Size


class R2D2ModelSettings(DQNModelSettings):
    rnn: CellName = "lstm"


class R2D2LearnSettings(DQNLearnSettings):
    burn_in: Count = 8
    target_theta: Fraction = 1.0
    """The fraction that the target network moves at each `target_update_freq` updates. 1 is a copy."""


class R2D2ReplaySettings(PriorityReplaySettings):
    alpha: NonNegative = Field(default=0.9, le=2)
    beta: Fraction = 0.6
    anneal_step: Count = 0


class R2D2OtherSettings(EpsilonGreedySettings):
    replay_buffer: R2D2ReplaySettings = Field(default_factory=R2D2ReplaySettings)


class R2D2Settings(DQNSettings):
    discount_factor: Fraction = 0.997
    nstep: Size = 5
    priority: bool = True
    model: R2D2ModelSettings = Field(default_factory=R2D2ModelSettings)
    learn: R2D2LearnSettings = Field(default_factory=R2D2LearnSettings)
    other: R2D2OtherSettings = Field(default_factory=R2D2OtherSettings)


class R2D2Policy(DQNPolicy):
    """R2D2 (Kapturowski et al., 2019). Its network gives Q-values as `rescale_value` compresses them."""

    names = ("r2d2",)
    Settings = R2D2Settings
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    settings: R2D2Settings

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_q = next_q_value(self.target_network, batch, self.model if self.settings.learn.double else None)
        return rescale_value(self.bootstrap(batch, unscale_value(next_q)))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss, metrics = super().loss(batch)
        return loss, metrics | {"q_value": unscale_value(metrics["q_value"])}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(self.settings.learn.target_update_freq, self.settings.learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return {name: unscale_value(values) for name, values in super().inspect(inputs).items()}
