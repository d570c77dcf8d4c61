"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.functional import clipped_surrogate_loss, value_loss
from rlpipe.model import VAC, RunningMoments, VACSettings, parameters_of, standardize
from rlpipe.policy import (
    ClippedLearnSettings,
    Metrics,
    OnPolicySettings,
    Policy,
    UpdateStep,
    actor_critic_outputs,
    actor_critic_problem,
    agreed,
    as_sequences,
    estimate_advantages,
    minibatches,
    valid_rows,
)
from rlpipe.utils.settings import Positive, PositiveCount

_GUARD_WEIGHT = 10.0


class PPOLearnSettings(ClippedLearnSettings):
    epoch_per_collect: PositiveCount = 10
    """Epochs over each rollout."""
    adv_norm: bool = True
    """Standardise the advantages of each rollout."""
    value_norm: bool = True
    """Train the critic on returns divided by their running standard deviation."""
    clip_schedule: Literal["constant", "linear"] = "constant"
    """The schedule of `clip_ratio`: `linear` anneals it to 0 at `max_env_step`."""
    target_kl: Positive | None = None
    """Early stopping: skip the remaining epochs once an epoch's mean KL divergence exceeds this."""
    kl_guard: Positive | None = 0.1
    """Penalise a minibatch's KL divergence above this threshold, to prevent policy collapse. Null turns it off."""
    sequence_length: PositiveCount = 16
    """For a recurrent model: the steps of backpropagation through time. It must divide `batch_size`."""


class PPOSettings(OnPolicySettings):
    recompute_adv: bool = True
    """Recompute values and advantages before each epoch (Andrychowicz et al., 2021)."""
    model: VACSettings = Field(default_factory=VACSettings)
    learn: PPOLearnSettings = Field(default_factory=PPOLearnSettings)


class PPOPolicy(Policy[PPOSettings]):
    """Proximal policy optimisation (PPO; Schulman et al., 2017), with the clipped surrogate loss and GAE."""

    names = ("ppo",)
    Settings = PPOSettings
    Model = VAC
    on_policy = True
    skips_invalid_rows = True

    def build(self) -> None:
        self.state_size = getattr(self.model, "state_size", 0)
        self._sequence_length()
        # The value scale is a buffer of the model, so that it is saved and sent with the weights.
        if not hasattr(self.model, "value_scale"):
            self.model.register_buffer("value_scale", torch.ones(()))
        self.update = UpdateStep(self.model, self.settings.learn)
        self.returns, self.rewards, self.least_value_scale = RunningMoments(), RunningMoments(), 1e-2

    @property
    def value_scale(self) -> Tensor:
        return self.model.get_buffer("value_scale")

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        distribution, _, memory = actor_critic_outputs(self.model, inputs)
        return {"action": distribution.mode(), **memory}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        distribution, value, memory = actor_critic_outputs(self.model, inputs)
        action = distribution.sample(generator)
        return {
            "action": action,
            "log_prob": distribution.log_prob(action),
            "value": value * self.value_scale,
            **memory,
        }

    def state_value(self, inputs: Batch) -> Tensor:
        return actor_critic_outputs(self.model, inputs)[1] * self.value_scale

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        learn = self.settings.learn
        distribution, value, _ = actor_critic_outputs(self.model, batch)
        log_prob = distribution.log_prob(batch.action)
        policy_loss, metrics = clipped_surrogate_loss(log_prob, batch.log_prob, batch.advantage, batch.clip)
        critic_loss = value_loss(value, batch.value_target)
        entropy = distribution.entropy().mean()
        loss = policy_loss + learn.value_weight * critic_loss - learn.entropy_weight * entropy
        return loss, {"loss": loss, "value_loss": critic_loss, "entropy": entropy, **metrics}

    def guarded_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The loss plus a penalty on KL divergence above `kl_guard`, since momentum can carry ratios past the clip."""
        (loss, metrics), limit = self.loss(batch), self.settings.learn.kl_guard
        return loss if limit is None else loss + _GUARD_WEIGHT * (metrics["approx_kl"] - limit).relu(), metrics

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        share = self.remaining if learn.clip_schedule == "linear" else 1
        clip = data.advantage.new_full((), learn.clip_ratio * share)
        if learn.value_norm:
            self._adapt_value_scale(valid_rows(data.select("value_target", "reward", "valid").flatten()))

        rows = self._rows(data)
        for epoch in range(learn.epoch_per_collect):
            if epoch and self.settings.recompute_adv:
                rows = self._rows(estimate_advantages(self, data, revalue=True))
            kl = []
            for batch in minibatches(rows, learn.batch_size, rng, self._sequence_length()):
                metrics = self.update(self.guarded_loss, Batch(batch, clip=clip))
                kl.append(metrics["approx_kl"])
                yield metrics
            if learn.target_kl and agreed(torch.stack(kl).mean() > learn.target_kl):
                break

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        distribution, value, _ = actor_critic_outputs(self.model, inputs)
        return {**parameters_of(distribution), "value": value * self.value_scale}

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        """Load weights, and keep their value scale as a lower bound: shrinking it would undo the trained critic."""
        super().start_from({"value_scale": self.value_scale, **weights})  # BC's weights have none
        if "value_scale" in weights:
            self.least_value_scale = float(self.value_scale)

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        distribution, value, _ = actor_critic_outputs(self.model, inputs)
        return actor_critic_problem(distribution, value, inputs, env)

    def _adapt_value_scale(self, rows: Batch) -> None:
        """Set the value scale to the targets' running standard deviation, capped by a bound from the rewards.

        Targets bootstrap from the critic, so a critic that drifts would raise its own scale, and so drift faster.
        """
        self.returns.update(rows.value_target)
        scale = self.returns.var.sqrt()
        if "reward" in rows and self.settings.gamma < 1:
            self.rewards.update(self.reward_scale(rows.reward))
            limit = 2 * (self.rewards.var + self.rewards.mean.square()).sqrt() / (1 - self.settings.gamma)
            scale = scale.minimum(limit.maximum(self.value_scale))
        self.value_scale.copy_(scale.clamp(min=self.least_value_scale))

    def _rows(self, rollout: Batch) -> Batch:
        """Flatten a rollout to the fields that the loss needs, with value targets and advantages normalised."""
        names = "obs", "action_mask", "state", "action", "log_prob", "advantage", "value_target", "valid"
        rows = valid_rows(as_sequences(rollout, *names) if self.state_size else rollout.select(*names).flatten())
        rows.value_target = rows.value_target / self.value_scale
        if self.settings.learn.adv_norm:
            rows.advantage = standardize(rows.advantage)
        return rows

    def _sequence_length(self) -> int:
        learn = self.settings.learn
        if self.state_size and learn.batch_size % learn.sequence_length:
            raise UsageError(f"policy.learn.batch_size is {learn.batch_size}; make it a multiple of sequence_length")
        return learn.sequence_length if self.state_size else 1
