"""Behaviour cloning (Pomerleau, 1989): maximise the likelihood of the recorded actions."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import VAC, VACSettings, parameters_of
from rlpipe.policy import (
    Metrics,
    OfflineSettings,
    Policy,
    UpdateStep,
    actor_critic_outputs,
    actor_critic_problem,
    replay_loss,
)


class BCSettings(OfflineSettings):
    model: VACSettings = Field(default_factory=VACSettings)


class BCPolicy(Policy[BCSettings]):
    """Behaviour cloning (BC). It uses PPO's model, so PPO can fine-tune its weights. The value head stays untrained."""

    names = ("bc",)
    Settings = BCSettings
    Model = VAC

    def build(self) -> None:
        if getattr(self.model, "state_size", 0):
            raise UsageError("bc learns from single steps, so its model cannot be recurrent; remove policy.model.rnn")
        self.update = UpdateStep(self.model, self.settings.learn)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": actor_critic_outputs(self.model, inputs)[0].mode()}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"action": actor_critic_outputs(self.model, inputs)[0].sample(generator)}

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        distribution = actor_critic_outputs(self.model, batch)[0]
        surprise = -distribution.log_prob(batch.action)
        loss, priorities = replay_loss(batch, surprise, surprise)
        return loss, {"loss": loss, "entropy": distribution.entropy().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        yield self.update(self.loss, data.select("obs", "action_mask", "action", "reward", "weight"))

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        return parameters_of(actor_critic_outputs(self.model, inputs)[0])

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        distribution, value, _ = actor_critic_outputs(self.model, inputs)
        return actor_critic_problem(distribution, value, inputs, env)
