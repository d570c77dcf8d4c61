"""Deep deterministic policy gradient (Lillicrap et al., 2016), with Gaussian exploration noise."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import EnsembleQAC, EnsembleSettings
from rlpipe.policy.acting import DeterministicActor
from rlpipe.policy.base import Policy
from rlpipe.policy.losses import squared_td_loss
from rlpipe.policy.protocols import ensemble_problem
from rlpipe.policy.settings import NoisyCollectSettings, OffPolicySettings, TwinCriticLearnSettings
from rlpipe.policy.target import TargetNetwork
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
    acting = DeterministicActor()
    action_kinds = ("continuous",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: EnsembleQAC

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="EnsembleQAC")
        self.target_actor, self.target_critic = TargetNetwork(actor), TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, self.settings.learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, self.settings.learn, "learning_rate_q")

    def q_values(self, obs: Any, action: Tensor) -> Any:
        return self.model.critic(network_input(obs), action).mean(2)

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        action = self.target_actor(next_obs).mean.tanh()
        return self.bootstrap(batch, self.target_critic(next_obs, action).mean(2).amin(1))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return squared_td_loss(batch, self.q_values(batch.obs, batch.action), self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = -self.q_values(batch.obs, self.greedy(batch)["action"]).mean()
        return loss, {"policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.critic_update(self.critic_loss, data)
        metrics = self.actor_update(self.actor_loss, data.select("obs")) | metrics
        self.target_actor.follow(rate=self.settings.learn.target_theta)
        self.target_critic.follow(rate=self.settings.learn.target_theta)
        yield metrics

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return ensemble_problem(self.model, inputs, env)
