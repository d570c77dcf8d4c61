"""Conservative Q-learning (Kumar et al., 2020): SAC with a penalty on the values of actions that the data lacks."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import conservative_penalty, squashed_gaussian
from rlpipe.model import QAC, QACSettings, normal_like, uniform_like
from rlpipe.policy.acting import SquashedGaussian
from rlpipe.policy.base import Policy
from rlpipe.policy.behavior import BehaviorLearnSettings, BehaviorModel
from rlpipe.policy.losses import soft_actor_loss, squared_td_loss, twin_q_values
from rlpipe.policy.settings import OfflineSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.settings import NonNegative, Positive, Size


class CQLLearnSettings(BehaviorLearnSettings, SoftLearnSettings):
    learning_rate: Positive = 1e-3
    min_q_weight: NonNegative = 0.02
    """The weight of the conservative penalty, which lowers the Q-values of actions that the data lacks."""
    num_actions: Size = 2
    """Actions sampled per transition for the conservative penalty: this many from the policy, and as many uniformly."""
    penalty_temperature: Positive = 0.02
    """The temperature of the penalty's logsumexp, in scaled rewards: about the gap that it opens between Q-values."""
    bounded_penalty: bool = True
    """Count the recorded action in the penalty's logsumexp. Otherwise the penalty can fall without end."""
    bc_weight: NonNegative = 0.002
    """The weight of a behaviour-cloning term in the actor's loss: the squared distance to the recorded action."""


class CQLSettings(OfflineSettings):
    model: QACSettings = Field(default_factory=QACSettings)
    learn: CQLLearnSettings = Field(default_factory=CQLLearnSettings)


class CQLPolicy(Policy[CQLSettings]):
    """Conservative Q-learning (CQL; Kumar et al., 2020): offline SAC that penalises out-of-distribution actions."""

    names = ("cql",)
    Settings = CQLSettings
    Model = QAC
    acting = SquashedGaussian()
    action_kinds = ("continuous",)
    discrete_form = "discrete_cql"
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: QAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_critic = TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.temperature = Temperature(learn.alpha)
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()
        self.behavior = BehaviorModel(actor, learn) if learn.scale_by_variance else None

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        """The TD target. It has no entropy term, as in the paper's experiments."""
        next_obs = network_input(batch.next_obs)
        policy = self.model.actor(next_obs)
        action = squashed_gaussian(policy.mean, policy.log_std, batch.noise)[0]
        return self.bootstrap(batch, torch.minimum(*self.target_critic(next_obs, action)))

    @torch.no_grad()
    def proposals(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Actions with their log-densities, to estimate the integral of exp Q by importance sampling (appendix F)."""
        policy = self.model.actor(network_input(batch.obs))
        log_uniform = torch.full_like(batch.reward, -batch.action.shape[1] * math.log(2))
        drawn = [squashed_gaussian(policy.mean, policy.log_std, noise) for noise in batch.policy_noise.unbind(1)]
        return drawn + [(action, log_uniform) for action in batch.uniform_actions.unbind(1)]

    def penalty(self, batch: Batch, q: Tensor) -> Tensor:
        """Each row's `T log(integral of exp(Q / T)) - q`, where `q`, `[batch, critics]`, values the recorded action."""
        learn = self.settings.learn
        actions, log_probs = zip(*self.proposals(batch), strict=True)
        repeated = Batch(obs=network_input(batch.obs)).map(lambda part: torch.cat([part] * len(actions))).obs
        values = torch.stack(self.model.critic(repeated, torch.cat(actions)), 1) / learn.penalty_temperature
        scores = list((values - torch.cat(log_probs)[:, None]).unflatten(0, (len(actions), -1)).unbind(0))
        recorded = q / learn.penalty_temperature
        if learn.bounded_penalty:  # no proposal hits the recorded action, so a spike of Q there would cost nothing
            scores.append(recorded)
        penalty = conservative_penalty(torch.stack(scores, 2) - math.log(len(scores)), recorded)
        return learn.penalty_temperature * penalty.mean(1)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = twin_q_values(self.model.critic, batch), self.target(batch)
        penalty = self.penalty(batch, q)
        loss, metrics = squared_td_loss(batch, q, target, self.settings.learn.min_q_weight * penalty)
        return loss, {**metrics, "penalty": penalty.mean()}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        soft_loss, metrics = soft_actor_loss(self.model, batch, self.temperature.alpha)
        loss = soft_loss * batch.get("q_scale", 1)
        if weight := self.settings.learn.bc_weight:
            metrics["bc_loss"] = (self.greedy(batch)["action"] - batch.action).square().mean()
            loss = loss + weight * metrics["bc_loss"]
        return loss, {**metrics, "policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        several = data.action[:, None].expand(-1, learn.num_actions, -1)
        uniform = 2 * uniform_like(several, rng) - 1
        noise = {"noise": normal_like(data.action, rng), "policy_noise": normal_like(several, rng)}
        metrics = self.critic_update(self.critic_loss, Batch(data, **noise, uniform_actions=uniform))
        scale = self.behavior.fit(data) if self.behavior else {}
        pairs = Batch(data.select("obs", "action"), noise=normal_like(data.action, rng), **scale)
        metrics = self.actor_update(self.actor_loss, pairs) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], -data.action.shape[1])
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics | scale
