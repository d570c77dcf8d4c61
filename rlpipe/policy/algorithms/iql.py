"""Implicit Q-learning (Kostrikov et al., 2022), which never evaluates out-of-distribution actions."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import expectile_loss
from rlpipe.model import QVAC, Gaussian, QVACSettings, parameters_of
from rlpipe.policy.base import Policy
from rlpipe.policy.behavior import BehaviorLearnSettings, BehaviorModel
from rlpipe.policy.losses import squared_td_loss, twin_q_values
from rlpipe.policy.protocols import twin_critic_problem
from rlpipe.policy.settings import OfflineSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.settings import Fraction, NonNegative

_LARGEST_WEIGHT = 100.0
_LEAST_LOG_STD = -5.0


class IQLLearnSettings(BehaviorLearnSettings):
    expectile: Fraction = 0.7
    """The state value is this expectile of the recorded actions' Q-values: 0.5 is their mean, and 1 their maximum."""
    beta: NonNegative = 100.0
    """The actor clones each action with the weight `exp(beta * advantage)`, up to 100. See `scale_by_variance`."""


class IQLSettings(OfflineSettings):
    model: QVACSettings = Field(default_factory=QVACSettings)
    learn: IQLLearnSettings = Field(default_factory=IQLLearnSettings)


class IQLPolicy(Policy[IQLSettings]):
    """Implicit Q-learning (IQL; Kostrikov et al., 2022): offline expectile regression and advantage-weighted BC."""

    names = ("iql",)
    Settings = IQLSettings
    Model = QVAC
    action_kinds = ("continuous",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: QVAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic, value = self.separate_networks("actor", "critic", "value", protocol="QVActorCritic")
        self.target_critic = TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.value_update = UpdateStep(value, learn, "learning_rate_q")
        self.behavior = BehaviorModel(actor, learn) if learn.scale_by_variance else None

    def distribution(self, inputs: Batch) -> Gaussian:
        policy = self.model.actor(network_input(inputs.obs))
        return Gaussian(policy.mean.tanh(), policy.log_std.clamp(min=_LEAST_LOG_STD))

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.distribution(inputs).mean}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"action": self.distribution(inputs).sample(generator).clamp(-1, 1)}

    def value_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        obs = network_input(batch.obs)
        advantage = torch.minimum(*self.target_critic(obs, batch.action)) - self.model.value(obs)
        loss = expectile_loss(advantage, self.settings.learn.expectile).mean()
        return loss, {"value_loss": loss, "advantage": advantage}

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        beta = self.settings.learn.beta * batch.get("q_scale", 1)
        weight = (beta * batch.advantage).clamp(max=math.log(_LARGEST_WEIGHT)).exp()
        loss = -(weight * self.distribution(batch).log_prob(batch.action)).mean()
        return loss, {"policy_loss": loss}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            target = self.bootstrap(batch, self.model.value(network_input(batch.next_obs)))
        return squared_td_loss(batch, twin_q_values(self.model.critic, batch), target)

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        pairs = data.select("obs", "action")
        scale = self.behavior.fit(data) if self.behavior else {}
        metrics = self.value_update(self.value_loss, pairs)
        metrics |= self.actor_update(self.actor_loss, Batch(pairs, advantage=metrics.pop("advantage"), **scale))
        metrics |= self.critic_update(self.critic_loss, data)
        self.target_critic.follow(rate=self.settings.learn.target_theta)
        yield metrics | scale

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return {**parameters_of(self.distribution(inputs)), "value": self.model.value(network_input(inputs.obs))}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        if self.model.value(network_input(inputs.obs)).shape != (len(inputs),):
            return f"its value should return a tensor of shape {[len(inputs)]}"
        return twin_critic_problem(self.model, inputs, env)
