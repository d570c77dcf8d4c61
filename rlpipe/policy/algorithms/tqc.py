"""Truncated quantile critics (Kuznetsov et al., 2020): SAC with quantile critics, whose top quantiles are dropped."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import quantile_huber_loss, squashed_gaussian, truncated_quantiles
from rlpipe.model import EnsembleQAC, EnsembleSettings, normal_like
from rlpipe.policy.acting import SquashedGaussian
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.protocols import ensemble_problem
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.settings import Copies, Count, Size


class TQCModelSettings(EnsembleSettings):
    num_critics: Copies = 2
    num_quantiles: Size = 25


class TQCLearnSettings(SoftLearnSettings):
    top_quantiles_to_drop: Count = 2
    """How many of the highest quantiles the target drops per critic, to reduce overestimation."""


class TQCSettings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: TQCModelSettings = Field(default_factory=TQCModelSettings)
    learn: TQCLearnSettings = Field(default_factory=TQCLearnSettings)

    @model_validator(mode="after")
    def _keeps_a_quantile(self) -> Self:
        if self.learn.top_quantiles_to_drop >= self.model.num_quantiles:
            raise ValueError("learn.top_quantiles_to_drop should be below model.num_quantiles")
        return self


class TQCPolicy(Policy[TQCSettings]):
    """Truncated quantile critics (TQC). Its model's `critic` returns quantiles `[batch, critics, n]`."""

    names = ("tqc",)
    Settings = TQCSettings
    Model = EnsembleQAC
    acting = SquashedGaussian()
    action_kinds = ("continuous",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: EnsembleQAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="EnsembleQAC")
        self.target_critic, self.temperature = TargetNetwork(critic), Temperature(learn.alpha)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()

    def soft_quantiles(self, critic: Any, obs: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The quantiles of an action from the policy, with its entropy bonus; and its log-probability."""
        obs = network_input(obs)
        policy = self.model.actor(obs)
        action, log_prob = squashed_gaussian(policy.mean, policy.log_std, noise)
        return critic(obs, action) - self.temperature.alpha * log_prob[:, None, None], log_prob

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        quantiles = self.soft_quantiles(self.target_critic, batch.next_obs, batch.noise)[0]
        return self.bootstrap(batch, truncated_quantiles(quantiles, self.settings.learn.top_quantiles_to_drop))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = self.model.critic(network_input(batch.obs), batch.action), self.target(batch)
        losses = torch.stack([quantile_huber_loss(each, target) for each in q.unbind(1)]).mean(0) / q.shape[2]
        loss, priorities = replay_loss(batch, losses, (target.mean(1, keepdim=True) - q.mean(2)).abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **priorities}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        quantiles, log_prob = self.soft_quantiles(self.model.critic, batch.obs, batch.noise)
        loss = -quantiles.mean()
        return loss, {"policy_loss": loss, "entropy": -log_prob.mean(), "alpha": self.temperature.alpha}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        metrics = self.actor_update(self.actor_loss, Batch(obs=data.obs, noise=normal_like(data.action, rng))) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], -data.action.shape[1])
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return ensemble_problem(self.model, inputs, env, self.settings.learn.top_quantiles_to_drop + 1)
