"""Conservative Q-learning for discrete actions (Kumar et al., 2020): double DQN with a penalty on unseen actions."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import conservative_penalty, huber_loss, quantile_huber_loss
from rlpipe.model import DQN, DQNModelSettings
from rlpipe.policy import (
    Metrics,
    OfflineLearnSettings,
    OfflineSettings,
    Policy,
    TargetNetwork,
    UpdateStep,
    action_value,
    best_action,
    epsilon_greedy,
    inspect_values,
    mean_values,
    network_input,
    q_network_problem,
    replay_loss,
)
from rlpipe.utils.settings import NonNegative, PositiveCount


class DiscreteCQLLearnSettings(OfflineLearnSettings):
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    min_q_weight: NonNegative = 1.0
    """The weight of the conservative penalty, which lowers the Q-values of actions that the data lacks."""


class DiscreteCQLSettings(OfflineSettings):
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DiscreteCQLLearnSettings = Field(default_factory=DiscreteCQLLearnSettings)


class DiscreteCQLPolicy(Policy[DiscreteCQLSettings]):
    """Conservative Q-learning (CQL; Kumar et al., 2020) for discrete actions: offline double DQN with a penalty."""

    names = ("discrete_cql",)
    Settings = DiscreteCQLSettings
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
        action = best_action(self.model(next_obs), batch.get("next_action_mask"))
        return self.bootstrap(batch, action_value(self.target_network(next_obs), action))

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        values = self.model(network_input(batch.obs))
        q, target = action_value(values, batch.action), self.target(batch)
        td_losses = quantile_huber_loss(q, target) if q.shape[1] > 1 else huber_loss(target - q).squeeze(1)
        branches = mean_values(values, batch.get("action_mask"))
        penalty = torch.stack([conservative_penalty(branch, q.mean(1)) for branch in branches]).mean(0)
        loss, priorities = replay_loss(batch, td_losses + self.settings.learn.min_q_weight * penalty, target - q)
        return loss, {"loss": loss, "penalty": penalty.mean(), "q_value": q.detach().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        metrics = self.update(self.loss, data)
        self.target_network.follow(period=self.settings.learn.target_update_freq)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return inspect_values(self.model(network_input(inputs.obs)), inputs)

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        return q_network_problem(self.model(network_input(inputs.obs)), inputs, env)
