"""Deep deterministic policy gradient (Lillicrap et al., 2016), with Gaussian exploration noise."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import (
    EnsembleQAC,
    EnsembleSettings,
    normal_like,
)
from rlpipe.policy import (
    Metrics,
    NoisyCollectSettings,
    OffPolicySettings,
    Policy,
    TargetNetwork,
    TwinCriticLearnSettings,
    UpdateStep,
    ensemble_problem,
    network_input,
    replay_loss,
)
from rlpipe.utils.settings import Count


class DDPGSettings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: EnsembleSettings = Field(default_factory=EnsembleSettings)
    learn: TwinCriticLearnSettings = Field(default_factory=TwinCriticLearnSettings)
    collect: NoisyCollectSettings = Field(default_factory=NoisyCollectSettings)


class DDPGPolicy(Policy[DDPGSettings]):
    """Deep deterministic policy gradient (DDPG). With several critics, the TD target uses their minimum."""

    names = ("ddpg",)
    Settings = DDPGSettings
    Model = EnsembleQAC
    action_kinds = ("continuous",)

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="EnsembleQAC")
        self.target_actor, self.target_critic = TargetNetwork(actor), TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, self.settings.learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, self.settings.learn, "learning_rate_q")

    @property
    def networks(self) -> Any:
        return self.model

    def q_values(self, obs: Any, action: Tensor) -> Any:
        return self.networks.critic(network_input(obs), action).mean(2)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).mean.tanh()}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"action": (action + self.settings.collect.noise_sigma * normal_like(action, generator)).clamp(-1, 1)}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        return self.bootstrap(
            batch, self.target_critic(next_obs, self.target_actor(next_obs).mean.tanh()).mean(2).amin(1)
        )

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = self.q_values(batch.obs, batch.action)
        error = self.target(batch)[:, None] - q
        loss, priorities = replay_loss(batch, error.square().mean(1), error.abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **priorities}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = -self.q_values(batch.obs, self.greedy(batch)["action"]).mean()
        return loss, {"policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.critic_update(self.critic_loss, data)
        metrics = self.actor_update(self.actor_loss, data.select("obs")) | metrics
        self.target_actor.follow(rate=self.settings.learn.target_theta)
        self.target_critic.follow(rate=self.settings.learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"mean": action, "value": self.q_values(inputs.obs, action).mean(1)}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return ensemble_problem(self.model, inputs, env)
