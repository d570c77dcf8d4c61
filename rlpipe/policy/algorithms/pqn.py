"""Parallelised Q-networks (Gallici et al., 2025): Q(lambda) on fresh rollouts, with no replay or target network."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.functional import episode_continues, lambda_return, value_loss
from rlpipe.model import PQN, PQNModelSettings
from rlpipe.policy.acting import EpsilonGreedy
from rlpipe.policy.action_values import action_value, best_action
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import minibatch_updates
from rlpipe.policy.settings import EpsilonSettings, LearnSettings, OnPolicySettings, RolloutSettings
from rlpipe.utils.settings import Fraction, Positive, PositiveCount, Settings


class PQNLearnSettings(LearnSettings):
    batch_size: PositiveCount = 128
    learning_rate: Positive = 5e-4
    epoch_per_collect: PositiveCount = 4
    """Epochs over each rollout."""


class PQNCollectSettings(RolloutSettings):
    n_sample: PositiveCount = 512
    gae_lambda: Fraction = 0.65


class PQNOtherSettings(Settings):
    eps: EpsilonSettings = Field(default_factory=EpsilonSettings)


class PQNSettings(OnPolicySettings):
    model: PQNModelSettings = Field(default_factory=PQNModelSettings)
    learn: PQNLearnSettings = Field(default_factory=PQNLearnSettings)
    collect: PQNCollectSettings = Field(default_factory=PQNCollectSettings)
    other: PQNOtherSettings = Field(default_factory=PQNOtherSettings)


class PQNPolicy(Policy[PQNSettings]):
    """Parallelised Q-network (PQN). Its model is a `QNetwork`, with layer normalisation and no target network."""

    names = ("pqn",)
    Settings = PQNSettings
    Model = PQN
    acting = EpsilonGreedy()
    on_policy = True
    action_kinds = ("discrete", "multi_discrete")
    explores_with = ("eps",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        self.update = UpdateStep(self.model, self.settings.learn)

    @torch.no_grad()
    def targets(self, rollout: Batch) -> Tensor:
        """The Q(lambda) return of each row of a `[steps, envs]` rollout."""
        settings, rows = self.settings, rollout.flatten()
        next_q = self.model(network_input(rows.next_obs))
        best = action_value(next_q, best_action(next_q, rows.get("next_action_mask"))).mean(1).view_as(rollout.reward)
        terminated = rollout.terminated & (not settings.learn.ignore_done)
        continues = episode_continues(rollout.terminated, rollout.truncated, rollout.stream)
        reward = self.reward_scale(rollout.reward)
        return lambda_return(reward, best, terminated, continues, settings.gamma, settings.collect.gae_lambda)

    def loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = action_value(self.model(network_input(batch.obs)), batch.action).mean(1)
        loss = value_loss(q, batch.target)
        return loss, {"loss": loss, "q_value": q.detach().mean()}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        rows = Batch(data.select("obs", "action"), target=self.targets(data)).flatten()
        for _ in range(self.settings.learn.epoch_per_collect):
            yield from minibatch_updates(partial(self.update, self.loss), rows, self.settings.learn.batch_size, rng)
