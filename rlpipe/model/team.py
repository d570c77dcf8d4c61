"""Actors and critics for the agents of a multi-agent env."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.data.batch import Batch, tree_map
from rlpipe.envs.spaces.actions import ActionKind
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import in_order
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.model.base import Activation, BundledModel, MemorySettings, ModelSettings, as_sizes, is_unset
from rlpipe.model.distributions import Distribution
from rlpipe.model.layers import flattener, hidden_layers, init_orthogonal
from rlpipe.model.memory import Memory, memory_on, previous_step
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.model.vac import distribution_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Number, PositiveCount, Rule, Size


class AgentNetwork(Protocol):
    """What `MAPPOPolicy` and `IPPOPolicy` need of each entry of a model's `networks`, an `nn.ModuleList`.

    `obs.own` is the agent's observation, and `obs.index` is one-hot among the agents that share the network.
    MAPPO's critic also gets `obs.state`. With a `Memory` as its `memory`, `actor` gets features in place of `obs`.
    One as `critic.memory` does the same for the critic.
    """

    def actor(self, obs: Batch, /) -> Distribution:
        """The action distribution for each row of `obs`."""

    def critic(self, obs: Batch, /) -> Tensor:
        """The state value of each row of `obs`, as `[batch]`."""


class AgentShare(NamedTuple):
    """The agents that share one network: indices `start` to `stop - 1` in a team of `team_size`."""

    group: int
    """The index of the agents' group. Agents with equal spaces form a group."""
    start: int
    """The index of the first agent."""
    stop: int
    """One past the index of the last agent."""
    team_size: int
    """The number of agents in the env."""
    choices: tuple[int, ...]
    """The number of options in each discrete part of an action."""
    dimensions: int
    """The number of continuous action dimensions."""

    def of_teams(self, rows: Batch) -> Batch:
        """Select these agents' rows from a batch of whole teams in agent order, as when acting."""
        view = self.view(rows)
        if self.stop - self.start == self.team_size:
            return view
        return view.map(lambda x: x.unflatten(0, (-1, self.team_size))[:, self.start : self.stop]).flatten()

    def among(self, rows: Batch) -> Tensor | slice:
        """Return an index that selects these agents' rows from a batch in any order."""
        if self.stop - self.start == self.team_size:
            return slice(None)
        found: Tensor = rows.obs.agent[:, self.start : self.stop].any(1).nonzero()[:, 0]
        return found

    def view(self, rows: Batch) -> Batch:
        """The rows in the form that this network takes, without the other groups' padding."""
        obs = Batch(rows.obs.select("state"), own=rows.obs[f"group{self.group}"])
        obs.index = rows.obs.agent[:, self.start : self.stop]
        view = Batch(rows, obs=obs)
        if "action_mask" in rows:
            view.action_mask = rows.action_mask[:, : sum(self.choices)]
        if "action" in rows:
            action = rows.action.reshape(len(rows), -1)[:, : len(self.choices) + self.dimensions]
            view.action = action if self.dimensions else action.long().squeeze(1)
        return view


def join_agents(shares: Sequence[AgentShare], outputs: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Merge each network's outputs for `of_teams` back into whole teams. Actions are padded to the widest."""
    if len(shares) == 1:
        return outputs[0]
    if any(each["action"].ndim > 1 for each in outputs):
        actions = [x["action"] if x["action"].ndim > 1 else x["action"][:, None] for x in outputs]
        width, is_float = max(x.shape[1] for x in actions), any(x.is_floating_point() for x in actions)
        padded = [nn.functional.pad(x.float() if is_float else x, (0, width - x.shape[1])) for x in actions]
        outputs = [{**each, "action": action} for each, action in zip(outputs, padded, strict=True)]

    def join(*columns: Tensor) -> Tensor:
        teams = [x.unflatten(0, (-1, share.stop - share.start)) for share, x in zip(shares, columns, strict=True)]
        return torch.cat(teams, 1).flatten(0, 1)

    return dict(tree_map(join, *map(Batch, outputs)).items())


def observe_agents(network: nn.Module, obs: Batch) -> None:
    """Update the observation normalisers of an `AgentNetwork`. One without a `select` follows `obs.own`."""
    for layer in network.modules():
        if isinstance(layer, ObservationNormalizer):
            layer.observe(obs if layer.select else obs.own)


class TeamModelSettings(MemorySettings):
    """`policy.model` of IPPO and MAPPO. Each shape is a list, with an entry per group of agents with equal spaces."""

    action_shape: list[Any] | None = None
    action_space: Annotated[list[ActionKind] | None, Rule.FROM_ENV] = None
    """The kind of each group's actions. It comes from the env."""
    group_sizes: Annotated[list[PositiveCount] | None, Rule.FROM_ENV] = None
    """The number of agents in each group, which are those with equal spaces. It comes from the env."""
    encoder_hidden_size_list: list[Size] = Field(default=[128, 128], min_length=1)
    activation: Activation = "tanh"
    rnn_inputs: list[Literal["action"]] | None = Field(default=None, exclude_if=is_unset)  # type: ignore[assignment]
    share_networks: bool = True
    """Parameter sharing: agents with equal spaces share a network and get a one-hot index. If false, none do."""
    log_std_init: Annotated[Number, Rule.INITIAL_VALUE] = 0.0
    """The initial log standard deviation of continuous actions, which range from -1 to 1."""

    @property
    def shares(self) -> list[AgentShare]:
        """The agents of each of the model's networks."""
        if self.group_sizes is None or self.action_shape is None or self.action_space is None:
            raise UsageError("The model's shapes come from the env; set env.env_id to pettingzoo:MODULE or a function")
        shares, team_size = [], sum(self.group_sizes)
        for group, (size, stop) in enumerate(zip(self.group_sizes, accumulate(self.group_sizes), strict=True)):
            sizes = self.action_shape[group]
            dimensions = sizes[-1] if self.action_space[group] in ("continuous", "hybrid") else 0
            choices = tuple(sizes[:-1] if dimensions else sizes)
            count = size if self.share_networks else 1
            starts = range(stop - size, stop, count)
            shares += [AgentShare(group, start, start + count, team_size, choices, dimensions) for start in starts]
        return shares

    def implied_by(self, env: EnvDescription) -> dict[str, Any]:
        """The shapes, action kinds and group sizes that `env` requires."""
        return self._forced_by(env)

    def parts_with_units(self, env: EnvDescription | None) -> bool | list[bool]:
        """One value serves all groups: true, unless an agent sees nothing with units, or an encoder gets integers."""
        if not isinstance(env, TeamDescription):
            return False
        by_group = [in_order(group.env.observations.zeros(1)) for group in env.groups]
        if self.encoder is not None:
            return all(self._has_units(part) for parts in by_group for part in parts)
        return all(any(map(self._has_units, parts)) for parts in by_group)

    @classmethod
    def _forced_by(cls, env: EnvDescription) -> dict[str, Any]:
        assert isinstance(env, TeamDescription)
        codecs = [group.env.actions for group in env.groups]
        implied = {
            "obs_shape": as_sizes(env.observations.shape),
            "action_shape": [[*x.choices, x.dimensions] if x.dimensions else list(x.choices) for x in codecs],
            "action_space": [codec.kind for codec in codecs],
            "group_sizes": env.sizes,
        }
        if "state_shape" in cls.model_fields:
            implied["state_shape"] = as_sizes(env.state_shape)
        return implied


class CentralModelSettings(TeamModelSettings):
    """`policy.model` of MAPPO, whose centralised critic also sees the global state."""

    state_shape: Annotated[list[Any] | None, Rule.FROM_ENV] = None
    """The shape of the global state that the critic sees. It comes from the env."""


class TeamVAC(BundledModel[CentralModelSettings]):
    """Actor and critic networks for a multi-agent env. With `state_shape`, the critics are centralised."""

    Settings = CentralModelSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.networks = nn.ModuleList(_ActorCritic(self.settings, share) for share in self.settings.shares)


class _ActorCritic(nn.Module):
    def __init__(self, s: CentralModelSettings, share: AgentShare) -> None:
        super().__init__()
        assert s.obs_shape and s.action_shape
        self._sizes, own = s.action_shape[share.group], {"own": s.obs_shape[share.group]}
        self.policy = _Tower(s, own, share, sum(self._sizes), 0.01)  # a small gain makes it nearly uniform at first
        self.critic = _Tower(s, own | ({"state": s.state_shape} if s.state_shape else {}), share, 1, 1.0)
        self.critic.layers.append(nn.Flatten(0))
        self.log_std = nn.Parameter(torch.full((share.dimensions,), s.log_std_init)) if share.dimensions else None

    @property
    def memory(self) -> Memory | None:
        return self.policy.memory

    def actor(self, obs: Batch) -> Distribution:
        return distribution_of(self.policy(obs), self._sizes, self.log_std)


class _Fields(nn.ModuleDict):
    """The features of some fields of `obs`, joined with the agent's index."""

    def __init__(self, s: ModelSettings, shapes: dict[str, Any], share: AgentShare) -> None:
        super().__init__()
        self._is_shared = share.stop - share.start > 1
        self.width = share.stop - share.start if self._is_shared else 0
        for field, shape in shapes.items():
            changes = {"obs_shape": shape} | ({"encoder": None} if field == "state" else {})
            layers, widths = flattener(s.model_copy(update=changes), second=True)
            self[field] = nn.Sequential(*layers)
            self.width += widths[0]
            for layer in self[field].modules():
                if isinstance(layer, ObservationNormalizer):
                    layer.select = partial(_select_field, field, layer.select)

    def forward(self, obs: Batch) -> Tensor:
        parts = [network(obs[field]) for field, network in self.items()]
        return torch.cat([*parts, obs.index] if self._is_shared else parts, 1)


class _Tower(nn.Module):
    """Hidden layers on some fields of `obs`, or with `rnn` on the features of a memory that reads those."""

    def __init__(self, s: MemorySettings, shapes: dict[str, Any], share: AgentShare, outputs: int, gain: float) -> None:
        super().__init__()
        fields, previous = _Fields(s, shapes, share), previous_step(s, share.choices, share.dimensions)
        self.memory = memory_on(fields, fields.width, s, previous) if s.rnn else None
        self.features = nn.Identity() if self.memory else fields
        sizes = [self.memory.output_size if self.memory else fields.width, *s.encoder_hidden_size_list]
        hidden = hidden_layers(sizes, s.activation)
        self.layers = init_orthogonal(nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs)), gain)

    def forward(self, obs: Any) -> Any:
        return self.layers(self.features(obs))


def _select_field(field: str, select: Callable[[Any], Tensor] | None, obs: Batch) -> Any:
    return select(obs[field]) if select else obs[field]
