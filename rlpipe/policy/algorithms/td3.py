"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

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
    NoisyCollectSettings,
    OffPolicySettings,
    Policy,
    TargetNetwork,
    UpdateStep,
    network_input,
    replay_loss,
    twin_critic_problem,
)
from rlpipe.utils.settings import Count


class TD3Settings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: QACSettings = Field(default_factory=QACSettings)
    learn: DelayedLearnSettings = Field(default_factory=DelayedLearnSettings)
    collect: NoisyCollectSettings = Field(default_factory=NoisyCollectSettings)


class TD3Policy(Policy[TD3Settings]):
    """Twin delayed DDPG (TD3; Fujimoto et al., 2018): twin critics, delayed actor updates and target smoothing."""

    names = ("td3",)
    Settings = TD3Settings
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
        return {"action": (action + self.settings.collect.noise_sigma * normal_like(action, generator)).clamp(-1, 1)}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        action = self.settings.learn.smoothed(self.target_actor(next_obs).mean.tanh(), batch.noise)
        return self.bootstrap(batch, torch.minimum(*self.target_critic(next_obs, action)))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        target = self.target(batch)
        q = torch.stack(self.networks.critic(network_input(batch.obs), batch.action), 1)
        error = target[:, None] - q
        loss, priorities = replay_loss(batch, error.square().mean(1), error.abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **priorities}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = -self.networks.critic(network_input(batch.obs), self.greedy(batch)["action"])[0].mean()
        return loss, {"policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        if self.critic_update.steps % learn.actor_update_freq == 0:
            metrics = self.actor_update(self.actor_loss, data.select("obs")) | metrics
            self.target_actor.follow(rate=learn.target_theta)
            self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"mean": action, "value": torch.minimum(*self.networks.critic(network_input(inputs.obs), action))}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return twin_critic_problem(self.model, inputs, env)
