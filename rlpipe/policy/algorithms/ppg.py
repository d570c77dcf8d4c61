"""Phasic policy gradient (Cobbe et al., 2021), learning from two views of a replay buffer."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch, tree_map
from rlpipe.model.normalizer import standardize
from rlpipe.model.ppg import PPG, PhasicNetworks
from rlpipe.model.vac import ActorCriticSettings
from rlpipe.policy.actor_critic import (
    ActorCriticPolicy,
    ActorCriticPolicySettings,
    Assessment,
    ClippedLearnSettings,
    clipped_policy_loss,
    run_network,
    value_loss,
)
from rlpipe.policy.minibatches import minibatches
from rlpipe.policy.settings import ReplayLearnSettings, ReplaySettings
from rlpipe.utils.settings import NonNegative, PositiveCount, Settings


class PPGLearnSettings(ClippedLearnSettings, ReplayLearnSettings):
    update_per_collect: PositiveCount = 32
    """Gradient updates after each collection."""
    adv_norm: bool = False
    """Standardise the advantages of each sampled batch."""
    aux_freq: PositiveCount = 5
    """Updates between auxiliary phases."""
    aux_train_epoch: PositiveCount = 6
    """Passes, in an auxiliary phase, over the value batches since the last."""
    aux_bc_weight: NonNegative = 1.0
    """The weight of the KL divergence that holds the policy still in an auxiliary phase."""


class PolicyViewSettings(ReplaySettings):
    replay_buffer_size: PositiveCount = 2048
    """The newest transitions, from which the policy learns."""


class ValueViewSettings(ReplaySettings):
    replay_buffer_size: PositiveCount = 8192
    """The newest transitions, from which the values learn."""


class PPGReplaySettings(Settings):
    policy: PolicyViewSettings = Field(default_factory=PolicyViewSettings)
    value: ValueViewSettings = Field(default_factory=ValueViewSettings)


class PPGOtherSettings(Settings):
    replay_buffer: PPGReplaySettings = Field(default_factory=PPGReplaySettings)


class PPGSettings(ActorCriticPolicySettings):
    model: ActorCriticSettings = Field(default_factory=ActorCriticSettings)
    learn: PPGLearnSettings = Field(default_factory=PPGLearnSettings)
    other: PPGOtherSettings = Field(default_factory=PPGOtherSettings)


class PPGOffPolicy(ActorCriticPolicy[PPGSettings]):
    names = ("ppg", "ppg_offpolicy")
    Settings = PPGSettings
    Model = PPG
    views = ("policy", "value")

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="PhasicNetworks")
        self.actor_update = UpdateStep(actor, self.settings.learn)
        self.critic_update = UpdateStep(critic, self.settings.learn)
        self._value_batches: list[Batch] = []

    @property
    def networks(self) -> PhasicNetworks:
        return cast(PhasicNetworks, self.model)

    def assess(self, inputs: Batch) -> Assessment:
        return run_network(self.networks.actor, inputs)._replace(value=self.networks.critic(network_input(inputs.obs)))

    def policy_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        learn = self.settings.learn
        distribution = run_network(self.networks.actor, batch).distribution
        log_prob = distribution.log_prob(batch.action)
        loss, metrics = clipped_policy_loss(log_prob, batch.log_prob, batch.advantage, learn.clip_ratio)
        entropy = distribution.entropy().mean()
        return loss - learn.entropy_weight * entropy, {"entropy": entropy, **metrics}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = value_loss(self.networks.critic(network_input(batch.obs)), batch.value_target)
        return self.settings.learn.value_weight * loss, {"value_loss": loss}

    def auxiliary_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Teach the policy's features the values, while KL(old policy, new policy) holds its actions still."""
        distribution, value, _ = run_network(self.networks.actor, batch)
        aux_loss, cloning_loss = value_loss(value, batch.value_target), distribution.kl_from(batch.old_policy).mean()
        loss = aux_loss + self.settings.learn.aux_bc_weight * cloning_loss
        return loss, {"aux_value_loss": aux_loss, "cloning_loss": cloning_loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        if self.settings.learn.adv_norm:
            data.policy.advantage = standardize(data.policy.advantage)
        metrics = self.critic_update(self.critic_loss, data.value) | self.actor_update(self.policy_loss, data.policy)
        self._value_batches.append(data.value.select("obs", "action_mask", "value_target"))
        if len(self._value_batches) >= self.settings.learn.aux_freq:
            metrics = self._auxiliary_phase(rng) | metrics
        yield metrics

    def _auxiliary_phase(self, rng: np.random.Generator) -> Metrics:
        rows = tree_map(lambda *parts: torch.cat(parts), *self._value_batches)
        self._value_batches.clear()
        self.set_training(False)
        with torch.no_grad():
            rows.old_policy = run_network(self.networks.actor, rows).distribution.params
        self.set_training(True)
        for _ in range(self.settings.learn.aux_train_epoch):
            for batch in minibatches(rows, self.settings.learn.batch_size, rng):
                metrics = self.actor_update(self.auxiliary_loss, batch)
                self.critic_update(self.critic_loss, batch)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"parts": super().state_dict(), "value_batches": list(self._value_batches)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["parts"])
        self._value_batches = [to_tensors(batch, self.device) for batch in state["value_batches"]]
