"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

import operator
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.settings import LrSchedule
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import squashed_gaussian
from rlpipe.model import QAC, QACSettings, normal_like
from rlpipe.policy.acting import SquashedGaussian
from rlpipe.policy.base import Policy
from rlpipe.policy.constraints import ConstrainedSettings
from rlpipe.policy.losses import soft_actor_loss, squared_td_loss, twin_q_values
from rlpipe.policy.memory import recall, recall_next, row_mean
from rlpipe.policy.settings import OffPolicySettings, SequenceSettings, WarmUpSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.defaults import IfBudget, IfCloned, IfRecurrent, IfVectors
from rlpipe.utils.settings import Count, Fraction, NonNegative, Positive, PositiveCount, Rule, Size


class SACModelSettings(QACSettings):
    encoder_hidden_size_list: Annotated[list[Size], IfVectors([128, 128])] = Field(default=[256, 256], min_length=1)
    mean_is_action: Annotated[bool, IfCloned(True)] = Field(default=False, exclude_if=operator.not_)


class SACLearnSettings(SoftLearnSettings, SequenceSettings, WarmUpSettings):
    batch_size: Annotated[PositiveCount, IfVectors(128), IfRecurrent(16)] = 256
    learning_rate: Annotated[Positive, IfVectors(3e-3)] = 3e-4
    lr_schedule: Annotated[LrSchedule, IfBudget("linear")] = "constant"
    update_per_collect: Annotated[PositiveCount, IfVectors(16), IfRecurrent(4)] = 8
    target_theta: Annotated[Fraction, IfVectors(0.03)] = 0.005
    learning_rate_policy: Annotated[Positive | None, IfCloned(1e-4)] = None
    alpha: Annotated[Positive, IfCloned(1e-4)] = 0.01
    auto_alpha: Annotated[bool, IfCloned(False)] = True
    critic_warmup: Annotated[Count, IfCloned(2000)] = 0
    clone_weight: Annotated[NonNegative, IfCloned(0.3), Rule.FIXED] = 0.0
    """The weight of a penalty for acting otherwise than the weights that the run started with."""


class SACSettings(OffPolicySettings, ConstrainedSettings):
    random_collect_size: Annotated[Count, IfCloned(0)] = 1000
    model: SACModelSettings = Field(default_factory=SACModelSettings)
    learn: SACLearnSettings = Field(default_factory=SACLearnSettings)


class SACPolicy(Policy[SACSettings]):
    """Soft actor-critic (SAC; Haarnoja et al., 2018) for continuous actions, with automatic entropy tuning."""

    names = ("sac",)
    Settings = SACSettings
    Model = QAC
    acting = SquashedGaussian()
    action_kinds = ("continuous",)
    discrete_form = "discrete_sac"
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: QAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_critic = TargetNetwork(critic)
        self.clone = TargetNetwork(actor) if learn.clone_weight else None  # which never follows
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.temperature = Temperature(learn.alpha)
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()

    @property
    def alpha(self) -> Tensor:
        return self.temperature.alpha

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        policy = self.model.actor(recall_next(self.model.actor, batch))
        action, log_prob = squashed_gaussian(policy.mean, policy.log_std, batch.noise)
        next_q = torch.minimum(*self.target_critic(recall_next(self.target_critic, batch), action))
        return self.bootstrap(batch, next_q - self.alpha * log_prob)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return squared_td_loss(batch, twin_q_values(self.model.critic, batch), self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss, metrics = soft_actor_loss(self.model, batch, self.alpha)
        if self.clone is None:
            return loss, metrics
        ours, theirs = (actor(recall(actor, batch)).mean.tanh() for actor in (self.model.actor, self.clone))
        return loss + self.settings.learn.clone_weight * row_mean(batch, (ours - theirs).square().sum(1)), metrics

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        states = Batch(data.select("obs", "sequence"), noise=normal_like(data.action, rng))
        metrics = self.actor_update(self.actor_loss, states) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], -data.action.shape[1])
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics
