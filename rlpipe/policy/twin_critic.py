"""What SAC and TD3 share: an actor that climbs the lower of two Q-functions."""

import logging
from abc import abstractmethod
from typing import Any, TypeVar, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.distributions import Gaussian
from rlpipe.model.qac import QAC, QACSettings, QActorCritic
from rlpipe.policy.settings import GradClipType, ReplayLearnSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temporal_difference import TDPolicy, TDSettings, weighted_loss
from rlpipe.utils.settings import Count, Fraction, Positive, PositiveCount

log = logging.getLogger(__name__)


class TwinLearnSettings(ReplayLearnSettings):
    batch_size: PositiveCount = 256
    """Transitions in one gradient update, on each rank."""
    update_per_collect: PositiveCount = 8
    """Gradient updates after each collection."""
    grad_clip_type: GradClipType = None
    """Limit the gradient's norm, each of its entries, or nothing."""
    learning_rate_q: Positive | None = None
    """The critics' step size. Left out, it is `learning_rate`."""
    learning_rate_policy: Positive | None = None
    """The actor's step size. Left out, it is `learning_rate`."""
    target_theta: Fraction = 0.005
    """The fraction by which a target network moves towards its source."""


class TwinSettings(TDSettings):
    random_collect_size: Count = 1000
    """Env steps of random actions before learning starts."""
    model: QACSettings = Field(default_factory=QACSettings)
    learn: TwinLearnSettings = Field(default_factory=TwinLearnSettings)


S = TypeVar("S", bound=TwinSettings)


class TwinCriticPolicy(TDPolicy[S]):
    Model = QAC
    action_kinds = ("continuous",)

    def build(self) -> None:
        actor, critic = self.separate_networks("actor", "critic", protocol="QActorCritic")
        learn = self.settings.learn
        self.target_critic = TargetNetwork(critic)
        self.actor_update = UpdateStep(actor, learn, learn.learning_rate_policy)
        self.critic_update = UpdateStep(critic, learn, learn.learning_rate_q)

    @property
    def networks(self) -> QActorCritic:
        return cast(QActorCritic, self.model)

    @abstractmethod
    def next_value(self, next_obs: Any, noise: Tensor) -> Tensor:
        """What the critics' target bootstraps from, given standard normal noise in the shape of the actions."""

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.networks.actor(network_input(inputs.obs)).mean.tanh()}

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            target = self.bootstrap(batch, self.next_value(network_input(batch.next_obs), batch.noise)[:, None])
        q = torch.stack(self.networks.critic(network_input(batch.obs), batch.action), 1)
        error = target - q
        loss, feedback = weighted_loss(batch, error.square().mean(1), error.abs())
        return loss, {"critic_loss": loss, "q_value": q.detach().mean(), **feedback}

    def with_noise(self, batch: Batch, rng: np.random.Generator, *names: str) -> Batch:
        """These fields, and `noise`. A loss that is handed its randomness stays a pure function."""
        noise = to_tensors(rng.standard_normal(batch.action.shape, np.float32), self.device)
        return Batch(batch.select(*names) if names else batch, noise=noise)

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        if not env.actions.bounded:
            log.warning("%s acts within 2 units of each unbounded dimension of %s", self.names[0], env.action_space)
        obs, needed = network_input(inputs.obs), [len(inputs), env.actions.dimensions]
        policy = self.networks.actor(obs)
        if not isinstance(policy, Gaussian) or list(policy.mean.shape) != needed:
            return f"its actor should return an rlpipe.model.Gaussian whose mean has shape {needed}"
        values = self.networks.critic(obs, policy.mean)
        if isinstance(values, Tensor) or [list(value.shape) for value in values] != [needed[:1]] * 2:
            return f"its critic should return two tensors of shape {needed[:1]}"
        return None
