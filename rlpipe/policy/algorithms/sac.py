"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import softplus

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.model.distributions import Gaussian
from rlpipe.policy.twin_critic import TwinCriticPolicy, TwinLearnSettings, TwinSettings
from rlpipe.utils.settings import Number, Positive


class SACLearnSettings(TwinLearnSettings):
    learning_rate: Positive = 3e-4
    """Adam's step size."""
    alpha: Positive = 1.0
    """The temperature, which weighs entropy against reward; with `auto_alpha`, its first value."""
    auto_alpha: bool = True
    """Learn the temperature, so that the policy's entropy tends to `target_entropy`."""
    target_entropy: Number | None = None
    """Left out, it is minus the number of action dimensions."""
    learning_rate_alpha: Positive | None = None
    """The temperature's step size. Left out, it is `learning_rate`."""


class SACSettings(TwinSettings):
    learn: SACLearnSettings = Field(default_factory=SACLearnSettings)


def squashed_sample(policy: Gaussian, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std * noise) and its log-density, both differentiable in the mean and the deviation."""
    sample = policy.mean + policy.log_std.exp() * noise
    log_slope = 2 * (math.log(2) - sample - softplus(-2 * sample))  # log(1 - tanh^2), without the cancellation
    log_density = -0.5 * noise.square() - policy.log_std - 0.5 * math.log(2 * math.pi) - log_slope
    return sample.tanh(), log_density.sum(1)


class SACPolicy(TwinCriticPolicy[SACSettings]):
    names = ("sac",)
    Settings = SACSettings

    def build(self) -> None:
        super().build()
        learn = self.settings.learn
        self.temperature = nn.ParameterDict({"log": torch.tensor(math.log(learn.alpha))}).to(self.device)
        self.alpha_update = UpdateStep(self.temperature, learn, learn.learning_rate_alpha)

    @property
    def alpha(self) -> Tensor:
        return self.temperature["log"].detach().exp()  # type: ignore[no-any-return]

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).sample(generator).tanh()}

    def next_value(self, next_obs: Any, noise: Tensor) -> Tensor:
        action, log_prob = squashed_sample(self.networks.actor(next_obs), noise)
        return torch.minimum(*self.target_critic(next_obs, action)) - self.alpha * log_prob

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        obs = network_input(batch.obs)
        action, log_prob = squashed_sample(self.networks.actor(obs), batch.noise)
        loss = (self.alpha * log_prob - torch.minimum(*self.networks.critic(obs, action))).mean()
        return loss, {"policy_loss": loss, "entropy": -log_prob.mean(), "alpha": self.alpha}

    def alpha_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return self.temperature["log"] * batch.excess_entropy, {}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, self.with_noise(data, rng))
        metrics = self.actor_update(self.actor_loss, self.with_noise(data, rng, "obs")) | metrics
        if learn.auto_alpha:
            wanted = -data.action.shape[1] if learn.target_entropy is None else learn.target_entropy
            self.alpha_update(self.alpha_loss, Batch(excess_entropy=metrics["entropy"] - wanted))
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics
