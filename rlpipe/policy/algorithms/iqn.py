"""Implicit quantile networks (Dabney et al., 2018): Q-learning of the whole quantile function of returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import quantile_huber_loss
from rlpipe.model import IQN, IQNModelSettings, uniform_like
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value, best_action
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.settings import EpsilonGreedySettings, OffPolicySettings, QLearnSettings
from rlpipe.policy.target import TargetNetwork


class IQNSettings(OffPolicySettings):
    model: IQNModelSettings = Field(default_factory=IQNModelSettings)
    learn: QLearnSettings = Field(default_factory=QLearnSettings)
    other: EpsilonGreedySettings = Field(default_factory=EpsilonGreedySettings)


class IQNPolicy(Policy[IQNSettings]):
    """Implicit quantile networks (IQN). The model maps `obs` and `tau` `[batch or 1, n]` to `[batch, actions, n]`."""

    names = ("iqn",)
    Settings = IQNSettings
    Model = IQN
    acting = EpsilonGreedy(lambda policy, obs: policy.even_quantiles(policy.model, obs))
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        count = (self.model.settings if isinstance(self.model, IQN) else self.settings.model).num_quantiles
        self.midpoints = (torch.arange(count) + 0.5) / count
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    def even_quantiles(self, network: Any, obs: Any) -> Any:
        """Quantiles at evenly spaced fractions. Their mean estimates the Q-value without sampling noise."""
        return network(network_input(obs), self.midpoints[None])

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        chooser = self.even_quantiles(self.model if self.settings.learn.double else self.target_network, batch.next_obs)
        quantiles = self.target_network(network_input(batch.next_obs), batch.next_tau)
        return self.bootstrap(batch, action_value(quantiles, best_action(chooser, batch.get("next_action_mask"))))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = action_value(self.model(network_input(batch.obs), batch.tau), batch.action), self.target(batch)
        loss, priorities = replay_loss(batch, quantile_huber_loss(q, target, batch.tau), target - q)
        return loss, {"loss": loss, "q_value": q.detach().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        like = self.midpoints.expand(len(data), -1)
        metrics = self.update(self.loss, Batch(data, tau=uniform_like(like, rng), next_tau=uniform_like(like, rng)))
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics
