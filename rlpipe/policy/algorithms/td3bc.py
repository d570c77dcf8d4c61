"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the recorded actions."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import QAC, QACSettings, normal_like
from rlpipe.policy.acting import DeterministicActor
from rlpipe.policy.base import Policy
from rlpipe.policy.behavior import BehaviorLearnSettings, BehaviorModel
from rlpipe.policy.losses import smoothed_next_value, squared_td_loss, twin_q_values
from rlpipe.policy.settings import DelayedLearnSettings, OfflineSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.settings import NonNegative


class TD3BCLearnSettings(BehaviorLearnSettings, DelayedLearnSettings):
    alpha: NonNegative = 100.0
    """The weight of Q, divided by its mean magnitude, against the behaviour-cloning loss. See `scale_by_variance`."""


class TD3BCSettings(OfflineSettings):
    model: QACSettings = Field(default_factory=QACSettings)
    learn: TD3BCLearnSettings = Field(default_factory=TD3BCLearnSettings)


class TD3BCPolicy(Policy[TD3BCSettings]):
    """TD3+BC (Fujimoto and Gu, 2021): offline TD3 with a behaviour-cloning term in the actor loss."""

    names = ("td3bc", "td3_bc")
    Settings = TD3BCSettings
    Model = QAC
    acting = DeterministicActor()
    action_kinds = ("continuous",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: QAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_actor, self.target_critic = TargetNetwork(actor), TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.behavior = BehaviorModel(actor, learn) if learn.scale_by_variance else None

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Add the target's smoothing noise, since an offline algorithm has no `collect.noise_sigma`."""
        action = self.greedy(inputs)["action"]
        return {"action": self.settings.learn.smoothed(action, normal_like(action, generator))}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_value = smoothed_next_value(self.target_actor, self.target_critic, batch, self.settings.learn)
        return self.bootstrap(batch, next_value)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return squared_td_loss(batch, twin_q_values(self.model.critic, batch), self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        action = self.greedy(batch)["action"]
        q = self.model.critic(network_input(batch.obs), action)[0]
        cloning = (action - batch.action).square().mean()
        alpha = self.settings.learn.alpha * batch.get("q_scale", 1) ** 1.5  # or some seeds leave an expert's actions
        loss = cloning - alpha * q.mean() / (q.detach().abs().mean() + 1e-8)
        return loss, {"policy_loss": loss, "bc_loss": cloning}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        scale = self.behavior.fit(data) if self.behavior else {}
        if self.critic_update.steps % learn.actor_update_freq == 0:
            metrics = self.actor_update(self.actor_loss, Batch(data.select("obs", "action"), **scale)) | metrics
            self.target_actor.follow(rate=learn.target_theta)
            self.target_critic.follow(rate=learn.target_theta)
        yield metrics | scale
