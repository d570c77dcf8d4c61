"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor also stays near the recorded actions."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import QAC, QACSettings, QActorCritic, normal_like
from rlpipe.policy import (
    DelayedLearnSettings,
    Metrics,
    OfflineLearnSettings,
    OfflineSettings,
    Policy,
    TargetNetwork,
    UpdateStep,
    network_input,
    replay_loss,
    twin_critic_problem,
)
from rlpipe.utils.settings import NonNegative


class TD3BCLearnSettings(OfflineLearnSettings, DelayedLearnSettings):
    alpha: NonNegative = 2.5
    """The weight of the Q term against the behaviour-cloning loss. Q-values are divided by their mean magnitude."""


class TD3BCModelSettings(QACSettings):
    normalize_obs: bool = True


class TD3BCSettings(OfflineSettings):
    model: TD3BCModelSettings = Field(default_factory=TD3BCModelSettings)
    learn: TD3BCLearnSettings = Field(default_factory=TD3BCLearnSettings)


class TD3BCPolicy(Policy[TD3BCSettings]):
    """TD3+BC (Fujimoto and Gu, 2021): offline TD3 with a behaviour-cloning term in the actor loss."""

    names = ("td3bc", "td3_bc")
    Settings = TD3BCSettings
    Model = QAC
    action_kinds = ("continuous",)

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_actor, self.target_critic = TargetNetwork(actor), TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, self.settings.learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, self.settings.learn, "learning_rate_q")

    @property
    def networks(self) -> QActorCritic:
        return cast(QActorCritic, self.model)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).mean.tanh()}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"action": self.settings.learn.smoothed(action, normal_like(action, generator))}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        action = self.settings.learn.smoothed(self.target_actor(next_obs).mean.tanh(), batch.noise)
        return self.bootstrap(batch, torch.minimum(*self.target_critic(next_obs, action)))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = torch.stack(self.networks.critic(network_input(batch.obs), batch.action), 1)
        error = self.target(batch)[:, None] - q
        loss, priorities = replay_loss(batch, error.square().mean(1), error.abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **priorities}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        action = self.greedy(batch)["action"]
        q = self.networks.critic(network_input(batch.obs), action)[0]
        cloning = (action - batch.action).square().mean()
        loss = cloning - self.settings.learn.alpha * q.mean() / (q.detach().abs().mean() + 1e-8)
        return loss, {"policy_loss": loss, "bc_loss": cloning}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        if self.critic_update.steps % learn.actor_update_freq == 0:
            metrics = self.actor_update(self.actor_loss, data.select("obs", "action")) | metrics
            self.target_actor.follow(rate=learn.target_theta)
            self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"mean": action, "value": torch.minimum(*self.networks.critic(network_input(inputs.obs), action))}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return twin_critic_problem(self.model, inputs, env)
