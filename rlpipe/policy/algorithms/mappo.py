"""Multi-agent PPO, with a centralised critic (MAPPO; Yu et al., 2022) or without (IPPO; de Witt et al., 2020)."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.data import Batch
from rlpipe.model import (
    AgentNetwork,
    AgentShare,
    CentralModelSettings,
    Distribution,
    RunningMoments,
    TeamModelSettings,
    TeamVAC,
    join_agents,
    observe_agents,
    parameters_of,
)
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import agreed, minibatch_sequence_length, rollout_rows
from rlpipe.policy.memory import advance, recall
from rlpipe.policy.proximal import (
    ProximalLearnSettings,
    adapt_value_scale,
    adopt_value_scale,
    explained_variance,
    normalize_targets,
    ppo_epochs,
    ppo_loss,
    with_kl_guard,
    with_metrics,
)
from rlpipe.policy.settings import OnPolicySettings, RolloutSettings
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import NonNegative, Positive, PositiveCount, Size


class TeamLearnSettings(ProximalLearnSettings):
    batch_size: PositiveCount = 256
    learning_rate: Positive = 7e-4
    entropy_weight: NonNegative = 0.01
    epoch_per_collect: PositiveCount = 5
    sequence_length: Size = 32
    value_norm: bool = False  # `reward_norm` already brings returns near 1


class TeamCollectSettings(RolloutSettings):
    n_sample: PositiveCount = 1024


class IPPOSettings(OnPolicySettings):
    model: TeamModelSettings = Field(default_factory=TeamModelSettings)
    learn: TeamLearnSettings = Field(default_factory=TeamLearnSettings)
    collect: TeamCollectSettings = Field(default_factory=TeamCollectSettings)


class MAPPOSettings(IPPOSettings):
    model: CentralModelSettings = Field(default_factory=CentralModelSettings)


class MAPPOPolicy(Policy[IPPOSettings]):
    """Multi-agent PPO with a centralised critic (MAPPO). Each network trains on the agents that share it."""

    names = ("mappo",)
    Settings: ClassVar[type[IPPOSettings]] = MAPPOSettings
    Model = TeamVAC
    on_policy = True
    action_kinds = ("team",)
    sees_state = True
    skips_invalid_rows = True
    supports_memory = True
    static_graph = True  # `learn` freezes, hooks and replaces no layer

    def build(self) -> None:
        learn, count = self.settings.learn, len(self.settings.model.shares)
        networks = getattr(self.model, "networks", ())
        if len(set(networks)) != count or len(networks) != count:
            raise UsageError(f"The model needs an nn.ModuleList networks, with {count} different AgentNetwork modules")
        held = {parameter for network in networks for parameter in network.parameters()}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in held:
                raise UsageError(f"The model's {name} would not be trained; move it into one of its networks")
        minibatch_sequence_length(self.state_size, learn)
        self.shares = self.settings.model.shares
        self.updates = [UpdateStep(network, learn) for network in networks]
        # The critics share one value scale. It is part of the weights only if it can differ from 1.
        scale = getattr(self.model, "value_scale", torch.ones(()))
        self.model.register_buffer("value_scale", scale, persistent=learn.value_norm)
        self.returns, self.rewards, self.least_value_scale = RunningMoments(), RunningMoments(), 1e-2
        self.fixed_settings = ("learn.value_norm",)

    @property
    def value_scale(self) -> Tensor:
        return self.model.get_buffer("value_scale")

    @property
    def networks(self) -> Iterator[tuple[AgentShare, Any]]:
        return zip(self.shares, self.model.get_submodule("networks").children(), strict=True)

    def distribution(self, network: AgentNetwork, rows: Batch) -> Distribution:
        return _masked(network.actor(recall(network, _for_actor(rows))), rows)

    def value(self, network: AgentNetwork, rows: Batch) -> Tensor:
        values = network.critic(recall(network.critic, rows))
        if values.ndim != 1:
            raise UsageError(f"The critic gave values of shape {list(values.shape)}; squeeze them to [batch]")
        return values

    def act(self, network: AgentNetwork, rows: Batch) -> tuple[Distribution, dict[str, Tensor]]:
        """The actor's distribution, and any `next_state`. A critic's memory follows too, where it has its inputs."""
        (features,), memory = advance(_for_actor(rows), network)
        if self.state_size and ("state" in rows.obs or not self.sees_state):
            memory |= advance(Batch(obs=rows.obs, state=memory.get("next_state", rows.state)), network.critic)[1]
        return _masked(network.actor(features), rows), memory

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        acted = [self.act(network, share.of_teams(inputs)) for share, network in self.networks]
        return join_agents(self.shares, [{"action": distribution.mode(), **memory} for distribution, memory in acted])

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Sample actions and their log-probabilities. Values are left to the learner."""
        outputs = []
        for share, network in self.networks:
            distribution, memory = self.act(network, share.of_teams(inputs))
            action = distribution.sample(generator)
            outputs.append({"action": action, "log_prob": distribution.log_prob(action), **memory})
        return join_agents(self.shares, outputs)

    def state_value(self, inputs: Batch) -> Tensor:
        values = torch.zeros_like(inputs.obs.agent[:, 0], dtype=torch.float32)
        for share, network in self.networks:
            own = share.among(inputs)
            values[own] = self.value(network, share.view(inputs).select("obs", "state")[own])
        return values * self.value_scale

    def loss(self, network: AgentNetwork, batch: Batch) -> tuple[Tensor, Metrics]:
        return ppo_loss(self.distribution(network, batch), self.value(network, batch), batch, self.settings.learn)

    def guarded_loss(self, network: AgentNetwork, batch: Batch) -> tuple[Tensor, Metrics]:
        return with_kl_guard(*self.loss(network, batch), self.settings.learn.kl_guard)

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn = self.settings.learn
        if learn.value_norm:
            adapt_value_scale(self, data)
        rows = rollout_rows(data, "obs", "action_mask", "action", "log_prob", "advantage", "value_target")
        epochs = partial(ppo_epochs, sequence_length=minibatch_sequence_length(self.state_size, learn))
        for (share, network), update in zip(self.networks, self.updates, strict=True):
            own = share.view(rows)[share.among(rows)]
            if agreed(not len(own)):
                continue
            is_first = not update.steps
            if is_first:  # or it would learn from zeros
                observe_agents(network, network_input(own.obs))
            own = normalize_targets(own, self.value_scale, learn)
            updates = epochs(partial(update, partial(self.guarded_loss, network)), own, learn, self.remaining, rng)
            yield from with_metrics(updates, explained_variance=explained_variance(data))
            if not is_first:
                observe_agents(network, network_input(own.obs))

    def start_from(self, weights: Mapping[str, Tensor]) -> None:
        if self.settings.learn.value_norm:
            weights = adopt_value_scale(self, weights)
        elif "value_scale" in weights:
            raise UsageError("The weights in init_from were trained with policy.learn.value_norm; set it to true")
        super().start_from(weights)

    def observe(self, trajectories: Batch) -> None:
        """Do nothing: `learn` updates each observation normaliser from its own agents' rows."""

    def observe_training_data(self, data: Batch) -> None:
        """Do nothing, for the same reason."""

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        """Each agent's distribution parameters, under keys such as `0/probabilities`, since shapes may differ."""
        found = [parameters_of(self.distribution(network, share.of_teams(inputs))) for share, network in self.networks]
        return {
            f"{agent}/{name}": rows[agent - share.start :: share.stop - share.start]
            for share, outputs in zip(self.shares, found, strict=True)
            for agent in range(share.start, share.stop)
            for name, rows in outputs.items()
        }


def _for_actor(rows: Batch) -> Batch:
    return Batch(rows, obs=rows.obs.select("own", "index"))


def _masked(distribution: Distribution, rows: Batch) -> Distribution:
    return distribution.masked(rows.action_mask) if "action_mask" in rows else distribution


class IPPOPolicy(MAPPOPolicy):
    """Independent PPO (IPPO; de Witt et al., 2020): each critic sees only its agent's own observation."""

    names = ("ippo",)
    Settings = IPPOSettings
    sees_state = False
    static_graph = True
