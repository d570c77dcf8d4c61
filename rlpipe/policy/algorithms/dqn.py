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
from rlpipe.model import DQN, DQNModelSettings, mask_scores, uniform_like
from rlpipe.policy import (
    EpsilonSettings,
    Metrics,
    OffPolicySettings,
    OtherSettings,
    Policy,
    ReplayLearnSettings,
    TargetNetwork,
    UpdateStep,
    network_input,
    replay_loss,
)
from rlpipe.utils.settings import PositiveCount


class DQNLearnSettings(ReplayLearnSettings):
    update_per_collect: PositiveCount = 4
    target_update_freq: PositiveCount = 100
    """Gradient updates between copies to the target network."""
    double: bool = True
    """Double DQN: the online network chooses the next action, and the target network values it."""
    loss: Literal["mse", "huber"] = "mse"
    """The loss on the TD error. With `model.num_quantiles` it is always the quantile Huber loss."""


class DQNOtherSettings(OtherSettings):
    eps: EpsilonSettings = Field(default_factory=EpsilonSettings)


class DQNSettings(OffPolicySettings):
    model: DQNModelSettings = Field(default_factory=DQNModelSettings)
    learn: DQNLearnSettings = Field(default_factory=DQNLearnSettings)
    other: DQNOtherSettings = Field(default_factory=DQNOtherSettings)


class DQNPolicy(Policy[DQNSettings]):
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
        """Epsilon-greedy. A random action is the best by random scores, so that the mask applies to it too."""
        q = expected(self.model(network_input(inputs.obs)))
        explores = uniform_like(q[0][:, :1], generator) < inputs.eps
        scores = [torch.where(explores, uniform_like(each, generator), each) for each in q]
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
        q = self.model(network_input(inputs.obs))
        value = value_of(q, best_action(q, inputs.get("action_mask"))).mean(1)
        return {"q_values": torch.cat(expected(q), 1), "value": value}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        found = [list(each.shape) for each in branches(self.model(network_input(inputs.obs)))]
        needed = [[len(inputs), options] for options in env.actions.choices]
        if [shape[:2] for shape in found] == needed:
            return None
        return f"it should return Q-values of shape {' and '.join(map(str, needed))}, but returned {str(found)[1:-1]}"


# A Q-network gives means or quantiles, with a branch for each choice of a MultiDiscrete action. An action's value
# is the mean of its branches' (Tavakoli et al., 2018), so the best action is the best option of each.


def branches(q: Tensor | list[Tensor]) -> list[Tensor]:
    return [q] if isinstance(q, Tensor) else list(q)


def expected(q: Tensor | list[Tensor]) -> list[Tensor]:
    """The Q-values of each branch as `[batch, options]`, with any quantiles averaged."""
    return [branch.mean(2) if branch.ndim == 3 else branch for branch in branches(q)]


def best_action(q: Tensor | list[Tensor], mask: Tensor | None) -> Tensor:
    values = expected(q)
    if mask is not None:
        values = list(map(mask_scores, values, mask.split([each.shape[1] for each in values], 1)))
    best = [each.argmax(1) for each in values]
    return best[0] if len(best) == 1 else torch.stack(best, 1)


def value_of(q: Tensor | list[Tensor], action: Tensor) -> Tensor:
    """The Q-value of `action` as `[batch, quantiles]`, where a mean counts as one quantile."""
    values = []
    for branch, option in zip(branches(q), action.reshape(len(action), -1).unbind(1), strict=True):
        quantiles = branch if branch.ndim == 3 else branch.unsqueeze(2)
        values.append(quantiles.gather(1, option[:, None, None].expand(-1, 1, quantiles.shape[2])).squeeze(1))
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)
