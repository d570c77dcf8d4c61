"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016) and with quantiles (Dabney et al., 2018)."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.distributions import uniform
from rlpipe.model.dqn import DQN, DQNModelSettings
from rlpipe.policy.action_values import best_action, branches, expected, value_of
from rlpipe.policy.epsilon import EpsilonSettings
from rlpipe.policy.settings import ReplayLearnSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temporal_difference import TDOtherSettings, TDPolicy, TDSettings, weighted_loss
from rlpipe.utils.settings import PositiveCount


class DQNLearnSettings(ReplayLearnSettings):
    update_per_collect: PositiveCount = 4
    """Gradient updates after each collection."""
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    double: bool = True
    """Let the online network choose the next action, and the target network value it."""
    loss: Literal["mse", "huber"] = "mse"
    """The penalty on the TD error. Quantiles have a loss of their own."""


class DQNOtherSettings(TDOtherSettings):
    eps: EpsilonSettings = Field(default_factory=EpsilonSettings)


class DQNSettings(TDSettings):
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DQNLearnSettings = Field(default_factory=DQNLearnSettings)
    other: DQNOtherSettings = Field(default_factory=DQNOtherSettings)


def huber(error: Tensor) -> Tensor:
    """error^2 / 2 up to an error of 1, and linear beyond."""
    return torch.nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")


def quantile_loss(quantiles: Tensor, target: Tensor) -> Tensor:
    """sum_i mean_j |tau_i - [error_ij < 0]| huber(error_ij), with error_ij = target_j - quantile_i, for each row."""
    error, count = target[:, None, :] - quantiles[:, :, None], quantiles.shape[1]
    tau = (torch.arange(count, device=error.device)[:, None] + 0.5) / count
    return (torch.where(error < 0, 1 - tau, tau) * huber(error)).mean(2).sum(1)


class DQNPolicy(TDPolicy[DQNSettings]):
    names = ("dqn",)
    Settings = DQNSettings
    Model = DQN
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)

    def build(self) -> None:
        self.target_network = TargetNetwork(self.model)
        self.update = UpdateStep(self.model, self.settings.learn)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": best_action(self.model(network_input(inputs.obs)), inputs.get("action_mask"))}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        q = expected(self.model(network_input(inputs.obs)))
        explores = uniform(q[0][:, :1], generator) < inputs.eps
        scores = [torch.where(explores, uniform(each, generator), each) for each in q]
        return {"action": best_action(scores, inputs.get("action_mask"))}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        next_q = self.target_network(next_obs)
        chooser = self.model(next_obs) if self.settings.learn.double else next_q
        return self.bootstrap(batch, value_of(next_q, best_action(chooser, batch.get("next_action_mask"))))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = value_of(self.model(network_input(batch.obs)), batch.action), self.target(batch)
        error = target - q
        if q.shape[1] > 1:
            losses = quantile_loss(q, target)
        else:
            losses = (huber(error) if self.settings.learn.loss == "huber" else error * error).squeeze(1)
        loss, feedback = weighted_loss(batch, losses, error)
        return loss, {"loss": loss, "q_value": q.detach().mean(), **feedback}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        found = [list(each.shape) for each in branches(self.model(network_input(inputs.obs)))]
        needed = [[len(inputs), options] for options in env.actions.choices]
        if [shape[:2] for shape in found] == needed:
            return None
        return f"it should return Q-values of shape {' and '.join(map(str, needed))}, but returned {str(found)[1:-1]}"
