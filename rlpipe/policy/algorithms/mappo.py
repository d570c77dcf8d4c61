"""Multi-agent PPO, with a centralised critic (MAPPO; Yu et al., 2022) or without (IPPO; de Witt et al., 2020)."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.functional import clipped_surrogate_loss, value_loss
from rlpipe.model import (
    AgentNetwork,
    AgentShare,
    CentralModelSettings,
    Distribution,
    ObservationNormalizer,
    TeamModelSettings,
    TeamVAC,
    join_agents,
    parameters_of,
    standardize,
)
from rlpipe.policy import (
    ClippedLearnSettings,
    Metrics,
    OnPolicySettings,
    Policy,
    RolloutSettings,
    UpdateStep,
    agreed,
    minibatches,
    network_input,
    valid_rows,
)
from rlpipe.utils.settings import NonNegative, Positive, PositiveCount


class TeamLearnSettings(ClippedLearnSettings):
    batch_size: PositiveCount = 256
    learning_rate: Positive = 7e-4
    entropy_weight: NonNegative = 0.01
    epoch_per_collect: PositiveCount = 5
    """Epochs over each rollout."""
    adv_norm: bool = True
    """Standardise the advantages of each rollout."""


class TeamCollectSettings(RolloutSettings):
    n_sample: PositiveCount = 1024


class IPPOSettings(OnPolicySettings):
    reward_norm: bool = True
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

    def build(self) -> None:
        count = len(self.settings.model.shares)
        if len(set(networks := getattr(self.model, "networks", ()))) != count or len(networks) != count:
            raise UsageError(f"The model needs an nn.ModuleList networks, with {count} different AgentNetwork modules")
        held = {parameter for network in networks for parameter in network.parameters()}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in held:
                raise UsageError(f"The model's {name} would not be trained; move it into one of its networks")
        self.shares = self.settings.model.shares
        self.updates = [UpdateStep(network, self.settings.learn) for network in networks]

    @property
    def networks(self) -> Iterator[tuple[AgentShare, Any]]:
        return zip(self.shares, self.model.get_submodule("networks").children(), strict=True)

    def distribution(self, network: AgentNetwork, rows: Batch) -> Distribution:
        distribution = network.actor(network_input(rows.obs.select("own", "index")))
        return distribution.masked(rows.action_mask) if "action_mask" in rows else distribution

    def value(self, network: AgentNetwork, obs: Batch) -> Tensor:
        values = network.critic(network_input(obs))
        if values.ndim != 1:
            raise UsageError(f"The critic gave values of shape {list(values.shape)}; squeeze them to [batch]")
        return values

    def greedy(self, inputs: Batch) -> dict[str, Tensor]:
        modes = [self.distribution(network, share.of_teams(inputs)).mode() for share, network in self.networks]
        return join_agents(self.shares, [{"action": mode} for mode in modes])

    def explore(self, inputs: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """Sample actions and their log-probabilities. Collectors run only the actors, not the critics."""
        outputs = []
        for share, network in self.networks:
            distribution = self.distribution(network, share.of_teams(inputs))
            action = distribution.sample(generator)
            outputs.append({"action": action, "log_prob": distribution.log_prob(action)})
        return join_agents(self.shares, outputs)

    def state_value(self, inputs: Batch) -> Tensor:
        values = torch.zeros_like(inputs.obs.agent[:, 0], dtype=torch.float32)
        for share, network in self.networks:
            own = share.among(inputs)
            values[own] = self.value(network, share.view(inputs).obs[own])
        return values

    def loss(self, network: AgentNetwork, batch: Batch) -> tuple[Tensor, Metrics]:
        learn, distribution = self.settings.learn, self.distribution(network, batch)
        log_prob = distribution.log_prob(batch.action)
        policy_loss, metrics = clipped_surrogate_loss(log_prob, batch.log_prob, batch.advantage, learn.clip_ratio)
        critic_loss = value_loss(self.value(network, batch.obs), batch.value_target)
        entropy = distribution.entropy().mean()
        loss = policy_loss + learn.value_weight * critic_loss - learn.entropy_weight * entropy
        return loss, {"loss": loss, "value_loss": critic_loss, "entropy": entropy, **metrics}

    def learn(self, data: Batch, rng: np.random.Generator) -> Iterator[Metrics]:
        learn, names = self.settings.learn, ("obs", "action_mask", "action", "log_prob", "advantage", "value_target")
        rows = valid_rows(data.select(*names, "valid").flatten())
        for (share, network), update in zip(self.networks, self.updates, strict=True):
            own = share.view(rows)[share.among(rows)]
            if agreed(not len(own)):
                continue
            if learn.adv_norm:
                own.advantage = standardize(own.advantage)
            for _ in range(learn.epoch_per_collect):
                for batch in minibatches(own, learn.batch_size, rng):
                    yield update(partial(self.loss, network), batch)
            for layer in network.modules():
                if isinstance(layer, ObservationNormalizer):
                    layer.observe(network_input(own.obs))

    def observe(self, trajectories: Batch) -> None:
        """Do nothing: `learn` updates each observation normaliser from its own agents' rows."""

    def inspect(self, inputs: Batch) -> dict[str, Tensor]:
        """Each agent's distribution parameters, under keys such as `0/probabilities`, since shapes may differ."""
        found = [parameters_of(self.distribution(network, share.of_teams(inputs))) for share, network in self.networks]
        return {
            f"{agent}/{name}": rows[agent - share.start :: share.stop - share.start]
            for share, outputs in zip(self.shares, found, strict=True)
            for agent in range(share.start, share.stop)
            for name, rows in outputs.items()
        }


class IPPOPolicy(MAPPOPolicy):
    """Independent PPO (IPPO; de Witt et al., 2020): each critic sees only its agent's own observation."""

    names = ("ippo",)
    Settings = IPPOSettings
    sees_state = False
