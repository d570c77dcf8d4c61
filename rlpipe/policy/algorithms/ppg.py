"""Phasic policy gradient (Cobbe et al., 2021), learning from two views of a replay buffer."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import clipped_surrogate_loss, value_loss
from rlpipe.model import PPG, ActorCriticSettings, standardize
from rlpipe.policy.acting import StochasticActor, actor_critic_outputs
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import minibatches
from rlpipe.policy.protocols import actor_critic_problem
from rlpipe.policy.settings import ClippedLearnSettings, OnPolicySettings, ReplayLearnSettings, ReplaySettings
from rlpipe.utils.settings import NonNegative, PositiveCount, Settings


class PPGLearnSettings(ClippedLearnSettings, ReplayLearnSettings):
    update_per_collect: PositiveCount = 32
    adv_norm: bool = False
    """Standardise the advantages of each sampled batch."""
    aux_freq: PositiveCount = 5
    """Updates between auxiliary phases."""
    aux_train_epoch: PositiveCount = 6
    """Epochs of an auxiliary phase, over the value batches since the last one."""
    aux_bc_weight: NonNegative = 1.0
    """The weight of the behaviour-cloning loss, a KL divergence that preserves the policy in an auxiliary phase."""


class PolicyViewSettings(ReplaySettings):
    replay_buffer_size: PositiveCount = 2048
    """How many of the newest transitions the policy network samples from."""


class ValueViewSettings(ReplaySettings):
    replay_buffer_size: PositiveCount = 8192
    """How many of the newest transitions the value network samples from."""


class PPGReplaySettings(Settings):
    policy: PolicyViewSettings = Field(default_factory=PolicyViewSettings)
    value: ValueViewSettings = Field(default_factory=ValueViewSettings)


class PPGOtherSettings(Settings):
    replay_buffer: PPGReplaySettings = Field(default_factory=PPGReplaySettings)


class PPGSettings(OnPolicySettings):
    model: ActorCriticSettings = Field(default_factory=ActorCriticSettings)
    learn: PPGLearnSettings = Field(default_factory=PPGLearnSettings)
    other: PPGOtherSettings = Field(default_factory=PPGOtherSettings)


class PPGOffPolicy(Policy[PPGSettings]):
    """Phasic policy gradient (PPG; Cobbe et al., 2021), off-policy: it trains on two views of a replay buffer."""

    names = ("ppg", "ppg_offpolicy")
    Settings = PPGSettings
    Model = PPG
    acting = StochasticActor("log_prob", submodule="actor")
    views = ("policy", "value")
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: PPG

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="PhasicNetworks")
        self.actor_update = UpdateStep(actor, self.settings.learn)
        self.critic_update = UpdateStep(critic, self.settings.learn)
        self.value_batches: list[Batch] = []

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return super().explore(inputs, generator) | {"value": self.state_value(inputs)}

    def state_value(self, inputs: Batch) -> Tensor:
        value: Tensor = self.model.critic(network_input(inputs.obs))
        return value

    def policy_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        learn = self.settings.learn
        distribution = actor_critic_outputs(self.model.actor, batch)[0]
        log_prob = distribution.log_prob(batch.action)
        loss, metrics = clipped_surrogate_loss(log_prob, batch.log_prob, batch.advantage, learn.clip_ratio)
        entropy = distribution.entropy().mean()
        return loss - learn.entropy_weight * entropy, {"entropy": entropy, **metrics}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        loss = value_loss(self.state_value(batch), batch.value_target)
        return self.settings.learn.value_weight * loss, {"value_loss": loss}

    def auxiliary_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """Distil the values into the policy network, with a KL(old, new) penalty that preserves the policy."""
        distribution, value, _ = actor_critic_outputs(self.model.actor, batch)
        aux_loss, cloning_loss = value_loss(value, batch.value_target), distribution.kl_from(batch.old_policy).mean()
        loss = aux_loss + self.settings.learn.aux_bc_weight * cloning_loss
        return loss, {"aux_value_loss": aux_loss, "cloning_loss": cloning_loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        if self.settings.learn.adv_norm:
            data.policy.advantage = standardize(data.policy.advantage)
        metrics = self.critic_update(self.critic_loss, data.value) | self.actor_update(self.policy_loss, data.policy)
        self.value_batches.append(data.value.select("obs", "action_mask", "value_target"))
        if len(self.value_batches) >= self.settings.learn.aux_freq:
            metrics = self._auxiliary_phase(rng) | metrics
        yield metrics

    def _auxiliary_phase(self, rng: np.random.Generator) -> Metrics:
        rows, self.value_batches = Batch.concatenate(self.value_batches), []
        self.model.eval()
        with torch.no_grad():
            rows.old_policy = actor_critic_outputs(self.model.actor, rows)[0].params
        self.model.train()
        for _ in range(self.settings.learn.aux_train_epoch):
            for batch in minibatches(rows, self.settings.learn.batch_size, rng):
                metrics = self.actor_update(self.auxiliary_loss, batch)
                self.critic_update(self.critic_loss, batch)
        return metrics

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        distribution = actor_critic_outputs(self.model.actor, inputs)[0]
        problem = actor_critic_problem(distribution, self.state_value(inputs), inputs, env)
        return problem or super().output_problem(inputs, env)
