"""IMPALA: an actor-critic that corrects for its collectors' old weights with V-trace (Espeholt et al., 2018)."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import episode_continues, vtrace
from rlpipe.model import VAC, VACSettings
from rlpipe.policy.acting import StochasticActor, actor_critic_outputs
from rlpipe.policy.actor_critic import actor_critic_loss, next_inputs
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import minibatch_sequence_length, minibatch_updates, rollout_rows
from rlpipe.policy.settings import LearnSettings, OnPolicySettings, RolloutSettings
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Fraction, NonNegative, Positive, PositiveCount, Size


class IMPALALearnSettings(LearnSettings):
    batch_size: PositiveCount = 256
    learning_rate: Positive = 6e-4
    value_weight: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus."""
    rho_clip_ratio: Positive = 1.0
    """V-trace's limit on the importance ratio of a step's TD error (rho bar)."""
    c_clip_ratio: Positive = 1.0
    """V-trace's limit on the trace coefficients (c bar), the importance ratios that propagate later TD errors."""
    sequence_length: Size = 32
    """For a recurrent model: the steps of backpropagation through time. It must divide `batch_size`."""


class IMPALACollectSettings(RolloutSettings):
    n_sample: PositiveCount = 256
    gae_lambda: Fraction = 1.0
    batches_ahead: PositiveCount = 2
    """Rollouts that a collector may send before it waits for the learner. This bounds the policy lag."""


class IMPALASettings(OnPolicySettings):
    model: VACSettings = Field(default_factory=VACSettings)
    learn: IMPALALearnSettings = Field(default_factory=IMPALALearnSettings)
    collect: IMPALACollectSettings = Field(default_factory=IMPALACollectSettings)


class IMPALAPolicy(Policy[IMPALASettings]):
    """IMPALA (Espeholt et al., 2018): an actor-critic with V-trace off-policy correction for policy lag."""

    names = ("impala",)
    Settings = IMPALASettings
    Model = VAC
    acting = StochasticActor("log_prob")
    on_policy = True
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        if self.settings.model.value_scale:
            raise UsageError("IMPALA has no value scale; remove policy.model.value_scale")
        self.state_size = getattr(self.model, "state_size", 0)
        minibatch_sequence_length(self.state_size, self.settings.learn)
        self.update = UpdateStep(self.model, self.settings.learn)

    @torch.no_grad()
    def targets(self, rollout: Batch) -> Batch:
        """The rows of a `[steps, envs]` rollout, with V-trace's `value_target` and `advantage`."""
        settings, shape, rows = self.settings, rollout.reward.shape, rollout.flatten()
        self.model.eval()  # as when acting, or dropout alone would change the importance ratios
        distribution, value, _ = actor_critic_outputs(self.model, rows)
        next_value = actor_critic_outputs(self.model, next_inputs(self, rollout).flatten())[1]
        self.model.train()
        value_target, advantage = vtrace(
            self.reward_scale(rollout.reward),
            value.view(shape),
            next_value.view(shape),
            (distribution.log_prob(rows.action) - rows.log_prob).exp().view(shape),
            rollout.terminated & (not settings.learn.ignore_done),
            episode_continues(rollout.terminated, rollout.truncated, rollout.stream),
            settings.gamma,
            settings.collect.gae_lambda,
            settings.learn.rho_clip_ratio,
            settings.learn.c_clip_ratio,
        )
        rollout = Batch(rollout, value_target=value_target, advantage=advantage)
        return rollout_rows(rollout, "obs", "action_mask", "action", "value_target", "advantage")

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        distribution, value, _ = actor_critic_outputs(self.model, batch)
        policy_loss = -(distribution.log_prob(batch.action) * batch.advantage).mean()
        return actor_critic_loss(policy_loss, distribution, value, batch, self.settings.learn)

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        """Train for one epoch over the rollout."""
        learn, update = self.settings.learn, partial(self.update, self.loss)
        length = minibatch_sequence_length(self.state_size, learn)
        yield from minibatch_updates(update, self.targets(data), learn.batch_size, rng, length)
