"""Behaviour cloning (Pomerleau, 1989): maximise the likelihood of the recorded actions."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import VAC, VACSettings, parameters_of
from rlpipe.policy.acting import StochasticActor, actor_critic_outputs
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.memory import row_mean
from rlpipe.policy.settings import OfflineLearnSettings, OfflineSettings, OffPolicySettings, SequenceSettings
from rlpipe.utils.defaults import IfRecurrent
from rlpipe.utils.settings import Count, PositiveCount, Size


class BCLearnSettings(OfflineLearnSettings, SequenceSettings):
    batch_size: Annotated[PositiveCount, IfRecurrent(16)] = 256
    sequence_length: Size = 32  # both are longer, since a dataset has no recorded states
    burn_in: Count = 16


class BCSettings(OfflineSettings):
    model: VACSettings = Field(default_factory=VACSettings)
    learn: BCLearnSettings = Field(default_factory=BCLearnSettings)


class BCPolicy(Policy[BCSettings]):
    """Behaviour cloning (BC). It uses PPO's model, so PPO can fine-tune its weights. The value head stays untrained."""

    names = ("bc",)
    Settings: ClassVar[type[OffPolicySettings]] = BCSettings
    Model = VAC
    acting = StochasticActor()
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.state_size = getattr(self.model, "state_size", 0)
        self.learns_from_sequences = bool(self.state_size)
        self.update = UpdateStep(self.model, self.settings.learn)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        distribution = actor_critic_outputs(self.model, batch)[0]
        losses = -distribution.log_prob(batch.action)
        loss, priorities = replay_loss(batch, losses, losses)
        return loss, {"loss": loss, "entropy": row_mean(batch, distribution.entropy()), **priorities}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        yield self.update(self.loss, data.select("obs", "action_mask", "action", "reward", "weight", "sequence"))

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        """Leave out the value, which is untrained."""
        return parameters_of(actor_critic_outputs(self.model, inputs)[0])
