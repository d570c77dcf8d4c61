"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import to_tensors
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.model.normalizer import RunningMoments, standardize
from rlpipe.model.vac import VAC, VACSettings
from rlpipe.policy.actor_critic import (
    ActorCriticPolicy,
    ActorCriticPolicySettings,
    Assessment,
    ClippedLearnSettings,
    clipped_policy_loss,
    run_network,
    value_loss,
)
from rlpipe.policy.minibatches import as_sequences, minibatches
from rlpipe.policy.settings import Schedule
from rlpipe.utils.distributed import on_any_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Positive, PositiveCount


class PPOLearnSettings(ClippedLearnSettings):
    epoch_per_collect: PositiveCount = 10
    """Passes over each rollout."""
    adv_norm: bool = True
    """Standardise the advantages of each rollout."""
    value_norm: bool = True
    """Train the critic on returns divided by their running deviation."""
    clip_schedule: Schedule = "constant"
    """`linear` takes `clip_ratio` to zero at `max_env_step`."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once one has a mean KL divergence above this."""
    sequence_length: PositiveCount = 16
    """For a recurrent model: the consecutive steps that gradients pass through. It must divide `batch_size`."""


class PPOSettings(ActorCriticPolicySettings):
    recompute_adv: bool = True
    """Estimate values and advantages anew before each epoch (Andrychowicz et al., 2021)."""
    model: VACSettings = Field(default_factory=VACSettings)
    learn: PPOLearnSettings = Field(default_factory=PPOLearnSettings)


class PPOPolicy(ActorCriticPolicy[PPOSettings]):
    names = ("ppo",)
    Settings = PPOSettings
    Model = VAC
    on_policy = True

    def build(self) -> None:
        learn = self.settings.learn
        self.state_size = getattr(self.model, "state_size", 0)
        self._length = learn.sequence_length if self.state_size else 1
        if learn.batch_size % self._length:
            raise UsageError(f"policy.learn.batch_size is {learn.batch_size}; make it a multiple of sequence_length")
        self.update = UpdateStep(self.model, learn)
        self.returns = RunningMoments().to(self.device)
        # The critic's unit is a buffer of the model, so that it goes wherever the weights go.
        if not hasattr(self.model, "value_scale"):
            self.model.register_buffer("value_scale", torch.ones((), device=self.device))

    @property
    def value_scale(self) -> Tensor:
        return self.model.get_buffer("value_scale")

    def assess(self, inputs: Batch) -> Assessment:
        distribution, value, memory = run_network(self.model, inputs)
        return Assessment(distribution, value * self.value_scale, memory)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        learn = self.settings.learn
        distribution, value, _ = run_network(self.model, batch)
        log_prob = distribution.log_prob(batch.action)
        policy_loss, metrics = clipped_policy_loss(log_prob, batch.log_prob, batch.advantage, batch.clip)
        critic_loss = value_loss(value, batch.value_target)
        entropy = distribution.entropy().mean()
        loss = policy_loss + learn.value_weight * critic_loss - learn.entropy_weight * entropy
        return loss, {"loss": loss, "value_loss": critic_loss, "entropy": entropy, **metrics}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        clip = data.advantage.new_tensor(learn.clip_ratio * (self.remaining if learn.clip_schedule == "linear" else 1))
        if learn.value_norm:
            self.returns.update(data.value_target)
            self.value_scale.copy_(self.returns.var.sqrt().clamp(min=1e-2))

        rows = self._rows(data)
        for epoch in range(learn.epoch_per_collect):
            if epoch and self.settings.recompute_adv:
                rows = self._rows(to_tensors(self.estimate(data, revalue=True), self.device))
            kl = []
            for batch in minibatches(rows, learn.batch_size, rng, self._length):
                metrics = self.update(self.loss, Batch(batch, clip=clip))
                kl.append(metrics["approx_kl"])
                yield metrics
            if learn.target_kl and on_any_rank(float(torch.stack(kl).mean()) > learn.target_kl):
                break

    def _rows(self, rollout: Batch) -> Batch:
        """What the loss needs of a rollout, a row for each transition."""
        names = "obs", "action_mask", "state", "action", "log_prob", "advantage", "value_target"
        rows = as_sequences(rollout, *names) if self.state_size else rollout.select(*names).flatten()
        rows.value_target = rows.value_target / self.value_scale
        if self.settings.learn.adv_norm:
            rows.advantage = standardize(rows.advantage)
        return rows
