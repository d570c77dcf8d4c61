"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.model.distributions import normal
from rlpipe.policy.settings import CollectSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.twin_critic import TwinCriticPolicy, TwinLearnSettings, TwinSettings
from rlpipe.utils.settings import NonNegative, PositiveCount


class TD3LearnSettings(TwinLearnSettings):
    actor_update_freq: PositiveCount = 2
    """Critic updates for each update of the actor and the target networks."""
    noise_sigma: NonNegative = 0.2
    """The deviation of the noise that smooths the target's action, whose range counts as -1 to 1."""
    noise_clip: NonNegative = 0.5
    """The limit of that noise."""


class TD3CollectSettings(CollectSettings):
    noise_sigma: NonNegative = 0.1
    """The deviation of the exploration noise."""


class TD3Settings(TwinSettings):
    learn: TD3LearnSettings = Field(default_factory=TD3LearnSettings)
    collect: TD3CollectSettings = Field(default_factory=TD3CollectSettings)


class TD3Policy(TwinCriticPolicy[TD3Settings]):
    names = ("td3",)
    Settings = TD3Settings

    def build(self) -> None:
        super().build()
        self.target_actor = TargetNetwork(self.model.get_submodule("actor"))

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        action = self.greedy(inputs)["action"]
        return {"action": (action + self.settings.collect.noise_sigma * normal(action, generator)).clamp(-1, 1)}

    def next_value(self, next_obs: Any, noise: Tensor) -> Tensor:
        learn = self.settings.learn
        smoothing = (learn.noise_sigma * noise).clamp(-learn.noise_clip, learn.noise_clip)
        action = (self.target_actor(next_obs).mean.tanh() + smoothing).clamp(-1, 1)
        return torch.minimum(*self.target_critic(next_obs, action))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = -self.networks.critic(network_input(batch.obs), self.greedy(batch)["action"])[0].mean()
        return loss, {"policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, self.with_noise(data, rng))
        if self.critic_update.steps % learn.actor_update_freq == 0:
            metrics = self.actor_update(self.actor_loss, data.select("obs")) | metrics
            self.target_actor.follow(rate=learn.target_theta)
            self.target_critic.follow(rate=learn.target_theta)
        yield metrics
