"""Soft actor-critic for discrete actions (Christodoulou, 2019), whose expectations are exact sums."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import Categorical, DiscreteQAC, QACSettings, parameters_of
from rlpipe.policy.action_values import action_value, inspect_values
from rlpipe.policy.base import Policy
from rlpipe.policy.losses import squared_td_loss
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.settings import Count


class DiscreteSACSettings(OffPolicySettings):
    random_collect_size: Count = 1000
    model: QACSettings = Field(default_factory=QACSettings)
    learn: SoftLearnSettings = Field(default_factory=SoftLearnSettings)


class DiscreteSACPolicy(Policy[DiscreteSACSettings]):
    """Discrete SAC. Its model's `actor` gives logits, and its `critic` two Q-values, each `[batch, actions]`."""

    names = ("discrete_sac",)
    Settings = DiscreteSACSettings
    Model = DiscreteQAC
    action_kinds = ("discrete",)
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: DiscreteQAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="DiscreteQAC")
        self.target_critic, self.temperature = TargetNetwork(critic), Temperature(learn.alpha)
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()

    def distribution(self, obs: Any, mask: Tensor | None) -> Categorical:
        policy = Categorical(self.model.actor(network_input(obs)))
        return policy if mask is None else policy.masked(mask)

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        return {"action": self.distribution(inputs.obs, inputs.get("action_mask")).mode()}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        return {"action": self.distribution(inputs.obs, inputs.get("action_mask")).sample(generator)}

    def soft_value(self, policy: Categorical, critic: Any, obs: Any) -> Tensor:
        with torch.no_grad():
            q = torch.minimum(*critic(network_input(obs)))
        return (policy.params.exp() * q).sum(1) + self.temperature.alpha * policy.entropy()

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        policy = self.distribution(batch.next_obs, batch.get("next_action_mask"))
        return self.bootstrap(batch, self.soft_value(policy, self.target_critic, batch.next_obs))

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = action_value(torch.stack(self.model.critic(network_input(batch.obs)), 2), batch.action)
        return squared_td_loss(batch, q, self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        policy = self.distribution(batch.obs, batch.get("action_mask"))
        loss = -self.soft_value(policy, self.model.critic, batch.obs).mean()
        legal = batch.action_mask.float() if "action_mask" in batch else torch.ones_like(policy.params)
        entropies = {"entropy": policy.entropy().mean(), "uniform_entropy": legal.sum(1).log().mean()}
        return loss, {"policy_loss": loss, **entropies, "alpha": self.temperature.alpha}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        metrics = self.critic_update(self.critic_loss, data)
        metrics = self.actor_update(self.actor_loss, data.select("obs", "action_mask")) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], metrics.pop("uniform_entropy") / 2)
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        q = torch.minimum(*self.model.critic(network_input(inputs.obs)))
        return {**parameters_of(self.distribution(inputs.obs, inputs.get("action_mask"))), **inspect_values(q, inputs)}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        obs, needed = network_input(inputs.obs), [len(inputs), *env.actions.choices]
        found = [list(each.shape) for each in (self.model.actor(obs), *self.model.critic(obs))]
        return None if found == [needed] * 3 else f"its actor and two critics should each give {needed}, not {found}"
