"""Soft actor-critic for discrete actions (Christodoulou, 2019), whose expectations are exact sums."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.envs import EnvDescription
from rlpipe.model import Categorical, DiscreteQAC, QACSettings, parameters_of
from rlpipe.policy.action_values import action_value, inspect_values
from rlpipe.policy.base import Policy
from rlpipe.policy.constraints import ConstrainedSettings
from rlpipe.policy.losses import clone_kl, squared_td_loss
from rlpipe.policy.memory import advance, recall, recall_next, row_mean
from rlpipe.policy.settings import OffPolicySettings, SequenceSettings, WarmUpSettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.defaults import IfCloned, IfRecurrent
from rlpipe.utils.settings import Count, NonNegative, Positive, PositiveCount, Rule


class DiscreteSACLearnSettings(SoftLearnSettings, SequenceSettings, WarmUpSettings):
    batch_size: Annotated[PositiveCount, IfRecurrent(16)] = 256
    update_per_collect: Annotated[PositiveCount, IfRecurrent(4)] = 8
    alpha: Annotated[Positive, IfCloned(1e-4)] = 0.01
    auto_alpha: Annotated[bool, IfCloned(False)] = True
    critic_warmup: Annotated[Count, IfCloned(2000)] = 0
    clone_weight: Annotated[NonNegative, IfCloned(0.03), Rule.FIXED] = 0.0
    """The weight of a penalty for acting otherwise than the weights that the run started with."""


class DiscreteSACSettings(OffPolicySettings, ConstrainedSettings):
    random_collect_size: Annotated[Count, IfCloned(0)] = 1000
    model: QACSettings = Field(default_factory=QACSettings)
    learn: DiscreteSACLearnSettings = Field(default_factory=DiscreteSACLearnSettings)


class DiscreteSACPolicy(Policy[DiscreteSACSettings]):
    """Discrete SAC. Its model's `actor` gives logits, and its `critic` two Q-values, each `[batch, actions]`."""

    names = ("discrete_sac",)
    Settings = DiscreteSACSettings
    Model = DiscreteQAC
    action_kinds = ("discrete",)
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    model: DiscreteQAC

    def build(self) -> None:
        learn = self.settings.learn
        actor, critic = self.separate_networks("actor", "critic", protocol="DiscreteQAC")
        self.target_critic, self.temperature = TargetNetwork(critic), Temperature(learn.alpha)
        self.clone = TargetNetwork(actor) if learn.clone_weight else None  # which never follows
        self.actor_update = UpdateStep(actor, learn, "learning_rate_policy")
        self.critic_update = UpdateStep(critic, learn, "learning_rate_q")
        self.alpha_update = UpdateStep(self.temperature, learn, "learning_rate_alpha", decay=False)
        self.fixed_settings = ("learn.alpha",) if learn.auto_alpha else ()

    def distribution(self, features: Any, mask: Tensor | None) -> Categorical:
        policy = Categorical(self.model.actor(features))
        return policy if mask is None else policy.masked(mask)

    def act(self, inputs: Batch) -> tuple[Categorical, dict[str, Tensor]]:
        (features, _), memory = advance(inputs, self.model.actor, self.model.critic)
        return self.distribution(features, inputs.get("action_mask")), memory

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        policy, memory = self.act(inputs)
        return {"action": policy.mode(), **memory}

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        policy, memory = self.act(inputs)
        return {"action": policy.sample(generator), **memory}

    def q_values(self, batch: Batch) -> Any:
        return self.model.critic(recall(self.model.critic, batch))

    def soft_value(self, policy: Categorical, twins: tuple[Tensor, Tensor]) -> Tensor:
        q = torch.minimum(*twins).detach()
        return (policy.params.exp() * q).sum(1) + self.temperature.alpha * policy.entropy()

    @torch.no_grad()
    def target(self, batch: Batch) -> Tensor:
        policy = self.distribution(recall_next(self.model.actor, batch), batch.get("next_action_mask"))
        return self.bootstrap(
            batch, self.soft_value(policy, self.target_critic(recall_next(self.target_critic, batch)))
        )

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        q = action_value(torch.stack(self.q_values(batch), 2), batch.action)
        return squared_td_loss(batch, q, self.target(batch))

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        policy = self.distribution(recall(self.model.actor, batch), batch.get("action_mask"))
        loss = -row_mean(batch, self.soft_value(policy, self.q_values(batch)))
        if self.clone is not None:
            cloned = self.clone(recall(self.clone, batch))
            loss = loss + self.settings.learn.clone_weight * row_mean(batch, clone_kl(cloned, policy.params, batch))
        legal = batch.action_mask.float() if "action_mask" in batch else torch.ones_like(policy.params)
        entropy, uniform = row_mean(batch, policy.entropy()), row_mean(batch, legal.sum(1).log())
        return loss, {
            "policy_loss": loss,
            "entropy": entropy,
            "uniform_entropy": uniform,
            "alpha": self.temperature.alpha,
        }

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        self.temperature.follow_setting(learn)
        metrics = self.critic_update(self.critic_loss, data)
        metrics = self.actor_update(self.actor_loss, data.select("obs", "action_mask", "sequence")) | metrics
        self.temperature.adapt(self.alpha_update, learn, metrics["entropy"], metrics.pop("uniform_entropy") / 2)
        self.target_critic.follow(rate=learn.target_theta)
        yield metrics

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        q = torch.minimum(*self.q_values(inputs))
        return {**parameters_of(self.act(inputs)[0]), **inspect_values(q, inputs)}

    def output_problem(self, inputs: Batch, env: EnvDescription) -> str | None:
        needed, logits = [len(inputs), *env.actions.choices], self.model.actor(recall(self.model.actor, inputs))
        found = [list(each.shape) for each in (logits, *self.q_values(inputs))]
        return None if found == [needed] * 3 else f"its actor and two critics should each give {needed}, not {found}"
