"""Behaviour cloning (Pomerleau, 1989): maximise the likelihood of the recorded actions."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import VAC, VACSettings, parameters_of
from rlpipe.policy.acting import StochasticActor, actor_critic_outputs
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.settings import OfflineSettings
from rlpipe.utils.errors import UsageError


class BCSettings(OfflineSettings):
    model: VACSettings = Field(default_factory=VACSettings)


class BCPolicy(Policy[BCSettings]):
    """Behaviour cloning (BC). It uses PPO's model, so PPO can fine-tune its weights. The value head stays untrained."""

    names = ("bc",)
    Settings = BCSettings
    Model = VAC
    acting = StochasticActor()
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        if getattr(self.model, "state_size", 0):
            raise UsageError("bc learns from single steps, so its model cannot be recurrent; remove policy.model.rnn")
        self.update = UpdateStep(self.model, self.settings.learn)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        distribution = actor_critic_outputs(self.model, batch)[0]
        losses = -distribution.log_prob(batch.action)
        loss, priorities = replay_loss(batch, losses, losses)
        return loss, {"loss": loss, "entropy": distribution.entropy().mean(), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        yield self.update(self.loss, data.select("obs", "action_mask", "action", "reward", "weight"))

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        """Leave out the value, which is untrained."""
        return parameters_of(actor_critic_outputs(self.model, inputs)[0])
