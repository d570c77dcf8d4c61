"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016) and with quantiles (Dabney et al., 2018)."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import huber_loss, quantile_huber_loss
from rlpipe.model import DQN, DQNModelSettings
from rlpipe.policy import (
    EpsilonGreedySettings,
    Metrics,
    OffPolicySettings,
    Policy,
    QLearnSettings,
    TargetNetwork,
    UpdateStep,
    action_value,
    best_action,
    epsilon_greedy,
    inspect_values,
    network_input,
    q_network_problem,
    replay_loss,
)


class DQNLearnSettings(QLearnSettings):
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the TD error. With `model.num_quantiles` it is always the quantile Huber loss."""


class DQNSettings(OffPolicySettings):
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DQNLearnSettings = Field(default_factory=DQNLearnSettings)
    other: EpsilonGreedySettings = Field(default_factory=EpsilonGreedySettings)


class DQNPolicy(Policy[DQNSettings]):
    """Deep Q-network (DQN; Mnih et al., 2015), with double, dueling and quantile (QR-DQN) options."""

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
        return {"action": epsilon_greedy(self.model(network_input(inputs.obs)), inputs, generator)}

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_obs = network_input(batch.next_obs)
        next_q = self.target_network(next_obs)
        chooser = self.model(next_obs) if self.settings.learn.double else next_q
        return self.bootstrap(batch, action_value(next_q, best_action(chooser, batch.get("next_action_mask"))))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q, target = action_value(self.model(network_input(batch.obs)), batch.action), self.target(batch)
        error = target - q
        if q.shape[1] > 1:
            losses = quantile_huber_loss(q, target)
        else:
            losses = (huber_loss(error) if self.settings.learn.loss == "huber" else error * error).squeeze(1)
        loss, priorities = replay_loss(batch, losses, error)
        return loss, {"loss": loss, "q_value": q.detach().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return inspect_values(self.model(network_input(inputs.obs)), inputs)

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return q_network_problem(self.model(network_input(inputs.obs)), inputs, env)
