"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import squashed_gaussian
from rlpipe.model import QAC, QACSettings, QActorCritic, normal_like, parameters_of
from rlpipe.policy import (
    Metrics,
    OffPolicySettings,
    Policy,
    SoftLearnSettings,
    TargetNetwork,
    Temperature,
    UpdateStep,
    network_input,
    replay_loss,
    twin_critic_problem,
)
from rlpipe.utils.settings import Count


class SACSettings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: QACSettings = Field(default_factory=QACSettings)
    learn: SoftLearnSettings = Field(default_factory=SoftLearnSettings)


class SACPolicy(Policy[SACSettings]):
    """Soft actor-critic (SAC; Haarnoja et al., 2018) for continuous actions, with automatic entropy tuning."""

    names = ("sac",)
    Settings = SACSettings
    Model = QAC
    action_kinds = ("continuous",)
    discrete_form = "discrete_sac"

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_critic = TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.temperature = Temperature(learn.alpha)
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()

    @property
    def networks(self) -> QActorCritic:
        return cast(QActorCritic, self.model)

    @property
    def alpha(self) -> Tensor:
        return self.temperature.alpha

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).mean.tanh()}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).sample(generator).tanh()}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        policy = self.networks.actor(next_obs)
        action, log_prob = squashed_gaussian(policy.mean, policy.log_std, batch.noise)
        return self.bootstrap(batch, torch.minimum(*self.target_critic(next_obs, action)) - self.alpha * log_prob)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        target = self.target(batch)
        q = torch.stack(self.networks.critic(network_input(batch.obs), batch.action), 1)
        error = target[:, None] - q
        loss, priorities = replay_loss(batch, error.square().mean(1), error.abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **priorities}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        obs = network_input(batch.obs)
        policy = self.networks.actor(obs)
        action, log_prob = squashed_gaussian(policy.mean, policy.log_std, batch.noise)
        loss = (self.alpha * log_prob - torch.minimum(*self.networks.critic(obs, action))).mean()
        return loss, {"policy_loss": loss, "entropy": -log_prob.mean(), "alpha": self.alpha}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        metrics = self.actor_update(self.actor_loss, Batch(obs=data.obs, noise=normal_like(data.action, rng))) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], -data.action.shape[1])
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        obs = network_input(inputs.obs)
        policy = self.networks.actor(obs)
        return {**parameters_of(policy), "value": torch.minimum(*self.networks.critic(obs, policy.mean.tanh()))}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return twin_critic_problem(self.model, inputs, env)
