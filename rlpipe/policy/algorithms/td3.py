"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import QAC, QACSettings, normal_like
from rlpipe.policy.acting import DeterministicActor
from rlpipe.policy.base import Policy
from rlpipe.policy.losses import smoothed_next_value, squared_td_loss, twin_q_values
from rlpipe.policy.memory import recall, row_mean
from rlpipe.policy.settings import DelayedLearnSettings, NoisyCollectSettings, OffPolicySettings, SequenceSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.defaults import IfRecurrent
from rlpipe.utils.settings import Count, PositiveCount


class TD3LearnSettings(DelayedLearnSettings, SequenceSettings):
    batch_size: Annotated[PositiveCount, IfRecurrent(16)] = 256
    update_per_collect: Annotated[PositiveCount, IfRecurrent(4)] = 8


class TD3Settings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: QACSettings = Field(default_factory=QACSettings)
    learn: TD3LearnSettings = Field(default_factory=TD3LearnSettings)
    collect: NoisyCollectSettings = Field(default_factory=NoisyCollectSettings)


class TD3Policy(Policy[TD3Settings]):
    """Twin delayed DDPG (TD3; Fujimoto et al., 2018): twin critics, delayed actor updates and target smoothing."""

    names = ("td3",)
    Settings = TD3Settings
    Model = QAC
    acting = DeterministicActor()
    action_kinds = ("continuous",)
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: QAC

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        self.target_actor, self.target_critic = TargetNetwork(actor), TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, self.settings.learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, self.settings.learn, "learning_rate_q")

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        next_value = smoothed_next_value(self.target_actor, self.target_critic, batch, self.settings.learn)
        return self.bootstrap(batch, next_value)

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return squared_td_loss(batch, twin_q_values(self.model.critic, batch), self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        actor, critic = self.model.actor, self.model.critic
        action = actor(recall(actor, batch)).mean.tanh() if "sequence" in batch else self.greedy(batch)["action"]
        loss = -row_mean(batch, critic(recall(critic, batch), action)[0])
        return loss, {"policy_loss": loss}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        metrics = self.critic_update(self.critic_loss, Batch(data, noise=normal_like(data.action, rng)))
        if self.critic_update.steps % learn.actor_update_freq == 0:
            metrics = self.actor_update(self.actor_loss, data.select("obs", "sequence")) | metrics
            self.target_actor.follow(rate=learn.target_theta)
            self.target_critic.follow(rate=learn.target_theta)
        yield metrics
