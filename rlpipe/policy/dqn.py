"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from rlpipe.data.batch import Batch
from rlpipe.envs.description import EnvDescription
from rlpipe.model.distributions import uniform
from rlpipe.model.dqn import DQN, DQNModelSettings
from rlpipe.policy.base import Policy
from rlpipe.policy.epsilon import EpsilonSettings
from rlpipe.policy.settings import PolicySettings, ReplayLearnSettings, ReplaySettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.tensors import network_input
from rlpipe.policy.update import Metrics, UpdateStep
from rlpipe.utils.settings import Count, Fraction, PositiveCount, Settings


class DQNLearnSettings(ReplayLearnSettings):
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    double: bool = True
    """Let the online network choose the next action, and the target network value it."""
    loss: Literal["mse", "huber"] = "mse"
    """The penalty on the TD error."""


class DQNOtherSettings(Settings):
    eps: EpsilonSettings = Field(default_factory=EpsilonSettings)
    replay_buffer: ReplaySettings = Field(default_factory=ReplaySettings)


class DQNSettings(PolicySettings):
    discount_factor: Fraction = 0.99
    """Gamma."""
    nstep: PositiveCount = 1
    """Rewards summed before the target bootstraps."""
    random_collect_size: Count = 0
    """Env steps of random actions before learning starts."""
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DQNLearnSettings = Field(default_factory=DQNLearnSettings)
    other: DQNOtherSettings = Field(default_factory=DQNOtherSettings)


def q_target(reward: Tensor, discount: Tensor, next_q: Tensor, next_q_chooser: Tensor) -> Tensor:
    """reward + discount * next_q[argmax next_q_chooser]. The Q-values are `[batch, actions]`, the rest `[batch]`."""
    best = next_q_chooser.argmax(-1, keepdim=True)
    return reward + discount * next_q.gather(-1, best).squeeze(-1)


class DQNPolicy(Policy[DQNSettings]):
    names = ("dqn",)
    Settings = DQNSettings
    Model = DQN
    action_kinds = ("discrete",)
    explores_with = ("eps",)

    def build(self) -> None:
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    def greedy(self, inputs: Batch) -> Tensor:
        q: Tensor = self.forward(inputs.obs)
        return q.argmax(-1)

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        q = self.forward(inputs.obs)
        explores, random_q = uniform(q[:, :1], generator) < inputs.eps, uniform(q, generator)
        return {"action": torch.where(explores, random_q, q).argmax(-1)}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        learn = self.settings.learn
        next_obs = network_input(batch.next_obs)
        next_q = self.target_network(next_obs)
        discount = batch.get("discount", self.settings.discount_factor)
        if not learn.ignore_done:
            discount = discount * ~batch.terminated
        return q_target(batch.reward, discount, next_q, self.model(next_obs) if learn.double else next_q)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = self.forward(batch.obs).gather(-1, batch.action.unsqueeze(-1)).squeeze(-1)
        penalty = functional.huber_loss if self.settings.learn.loss == "huber" else functional.mse_loss
        loss = penalty(q, self.target(batch))
        return loss, {"loss": loss, "q_value": q.detach().mean()}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics

    def output_problem(self, obs: Tensor, env: EnvDescription) -> str | None:
        q, needed = self.forward(obs), [len(obs), env.actions.size]
        found = list(q.shape) if isinstance(q, Tensor) else type(q).__name__
        return None if found == needed else f"it should return Q-values of shape {needed}, but returned {found}"
