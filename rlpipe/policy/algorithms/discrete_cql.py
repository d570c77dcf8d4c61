"""Conservative Q-learning for discrete actions (Kumar et al., 2020): double DQN with a penalty on unseen actions."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import conservative_penalty
from rlpipe.model import DQN, DQNModelSettings
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value, mean_values
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.losses import next_q_value, q_learning_losses
from rlpipe.policy.settings import OfflineLearnSettings, OfflineSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.settings import NonNegative, PositiveCount


class DiscreteCQLLearnSettings(OfflineLearnSettings):
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    min_q_weight: NonNegative = 0.02
    """The weight of the conservative penalty, which lowers the Q-values of actions that the data lacks."""


class DiscreteCQLSettings(OfflineSettings):
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DiscreteCQLLearnSettings = Field(default_factory=DiscreteCQLLearnSettings)


class DiscreteCQLPolicy(Policy[DiscreteCQLSettings]):
    """Conservative Q-learning (CQL; Kumar et al., 2020) for discrete actions: offline double DQN with a penalty."""

    names = ("discrete_cql",)
    Settings = DiscreteCQLSettings
    Model = DQN
    acting = EpsilonGreedy()
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        return self.bootstrap(batch, next_q_value(self.target_network, batch, chooser=self.model))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        values = self.model(network_input(batch.obs))
        q, target = action_value(values, batch.action), self.target(batch)
        td_losses = q_learning_losses(q, target, huber=True)
        branches = mean_values(values, batch.get("action_mask"))
        penalty = torch.stack([conservative_penalty(branch, q.mean(1)) for branch in branches]).mean(0)
        loss, priorities = replay_loss(batch, td_losses + self.settings.learn.min_q_weight * penalty, target - q)
        return loss, {"loss": loss, "penalty": penalty.mean(), "q_value": q.detach().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics
