"""The agents and the spaces of a multi-agent env, and the codec between its records and its agents' streams."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import Batch, leaves, tree_map
from rlpipe.envs.episode import RETURN
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import ChannelAxis, ObservationCodec, in_order
from rlpipe.envs.spaces.records import Array, Space
from rlpipe.envs.spaces.serialization import space_from_json, space_to_json
from rlpipe.envs.teams.actions import TeamActions
from rlpipe.utils.errors import UsageError

Agent = str | int
ByAgent = Mapping[Agent, Any]
Endings = Mapping[Agent, tuple[bool, bool]]
"""For each agent that has ended in a step, whether it terminated and whether it was truncated."""

OUTCOMES = {"reward": np.float32, "terminated": bool, "truncated": bool, "acted": bool}
"""A record's fields for the step that led to it, each with an entry for every agent."""


class AgentGroup(NamedTuple):
    """Agents with equal spaces."""

    agents: list[Agent]
    env: EnvDescription


class TeamDescription(EnvDescription):
    """Describes a multi-agent env. Each env's record holds every group's observations and the `OUTCOMES`.

    Encoded, it is a row for each agent. Its `obs` has `agent`, which is one-hot; the agent's own observation in the
    field of its group, `group0`, `group1` and so on, with zeros in the others; and with `reads_state`, `state`.
    """

    multi_agent = True

    def __init__(
        self, title: str, groups: Sequence[AgentGroup], state_space: Space | None, reads_state: bool = False
    ) -> None:
        self.title, self.groups, self.state_space, self.reads_state = title, list(groups), state_space, reads_state
        self.masked_agents: list[Agent] = []
        """The agents that had an action mask in their info at the first reset."""
        self.agents = [agent for group in groups for agent in group.agents]
        self.sizes = [len(group.agents) for group in groups]
        self.streams, self.indices = len(self.agents), {agent: index for index, agent in enumerate(self.agents)}
        self._slices = [slice(*edges) for edges in pairwise(accumulate(self.sizes, initial=0))]
        axis = groups[0].env.channel_axis
        self._state: EnvDescription | None = None
        if state_space is not None:
            self._state = EnvDescription(None, state_space, spaces.Discrete(1), channel_axis=axis)
        self._places = {x: (number, i) for number, group in enumerate(groups) for i, x in enumerate(group.agents)}
        self._plain = [(env.raw_space.shape, env.raw_space.dtype) for _, env in groups]
        if state_space is not None:
            self._plain.append((state_space.shape, state_space.dtype))
        self._fields = [str(number) for number in range(len(groups))]
        observations = spaces.Dict([(str(x), env.observation_space) for agents, env in groups for x in agents])
        actions = spaces.Dict([(str(x), env.action_space) for agents, env in groups for x in agents])
        super().__init__(None, observations, actions, channel_axis=axis)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.title, self.groups, self.state_space, self.reads_state
        return (
            TeamDescription,
            arguments,
            {"running_statistics": self.running_statistics, "masked_agents": self.masked_agents},
        )

    @property
    def name(self) -> str:
        return self.title

    @property
    def episode_keys(self) -> list[str]:
        return [f"{RETURN}{agent}" for agent in self.agents]

    @property
    def may_have_mask_in_info(self) -> bool:
        return False  # each group's description says that of its agents

    def variant(self, obs_keys: Sequence[str] | None, channel_axis: ChannelAxis, state: bool) -> EnvDescription:
        groups = [AgentGroup(agents, env.variant(obs_keys, channel_axis, False)) for agents, env in self.groups]
        found = TeamDescription(self.title, groups, self.state_space, state)
        found.masked_agents = self.masked_agents
        return found

    @cached_property
    def observations(self) -> ObservationCodec:
        return _Streams(self)

    @cached_property
    def actions(self) -> Any:
        return TeamActions([env.action_space for _, env in self.groups], self.sizes)

    @cached_property
    def action_type(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.actions.record_type
        return dtype

    @cached_property
    def masked(self) -> bool:
        return any(env.masked for _, env in self.groups)

    @cached_property
    def record_type(self) -> np.dtype[Any]:
        fields: list[Any] = [(str(i), env.record_type, (len(agents),)) for i, (agents, env) in enumerate(self.groups)]
        fields += [(name, dtype, (self.streams,)) for name, dtype in {**OUTCOMES, "goes_on": bool}.items()]
        if self._state and self.reads_state:
            fields.append(("state", self._state.record_type))
        return np.dtype(fields)

    @property
    def state_shape(self) -> Any:
        """The shape of the encoded global `state`."""
        if self._state:
            return self._state.observations.shape
        state = _all_observations([env.observations.zeros(len(agents)) for agents, env in self.groups], 1)
        return tuple(part.shape[1:] for part in in_order(state))

    def set_channel_axis(self, axis: ChannelAxis) -> None:
        for _, env in self.groups:
            env.set_channel_axis(axis)
        if self._state:
            self._state.set_channel_axis(axis)
        super().set_channel_axis(axis)

    def set_frame_stack(self, count: int) -> None:
        if count > 1:
            raise UsageError(
                f"env.frame_stack is for a single agent, but {self.name} has several; remove it, and have the env or "
                "a wrapper put earlier values in each agent's observation"
            )

    def blank_record(self, acted: Sequence[Agent], ended: Endings, goes_on: Iterable[Agent]) -> Array:
        """A record with these agents' flags, and zeros for observations and rewards."""
        record = np.zeros((), self.record_type)
        record["acted"][[self.indices[agent] for agent in acted]] = True
        record["goes_on"][[self.indices[agent] for agent in goes_on]] = True
        record["truncated"] = ~record["acted"]  # so that no return runs through an absent agent's rows
        for agent, flags in ended.items():
            record["terminated"][self.indices[agent]], record["truncated"][self.indices[agent]] = flags
        return record

    def pack(self, observations: ByAgent, infos: ByAgent, record: Array) -> None:
        """Write these agents' observations into `record`. For one without a mask, all actions are legal."""
        columns = [record[name] for name in self._fields]
        for agent, obs in observations.items():
            number, place = self._places[agent]
            info = infos.get(agent) or ()
            if type(obs) is not np.ndarray or (obs.shape, obs.dtype) != self._plain[number] or masks.KEY in info:
                env = self.groups[number].env
                if masks.KEY in info and env.actions.choices and not env.masked:
                    raise UsageError(
                        f"The info of {agent} in {self.name} has {masks.KEY}; put one in the infos of reset() too, "
                        "even if the agent joins later"
                    )
                try:
                    obs = env.record(obs, info or {}, ended=True)  # so that the mask is optional
                except Misfit as misfit:
                    misfit.args = (f"for {agent} {misfit}",)
                    raise
            columns[number][place] = obs

    def unpack_action(self, record: Any) -> dict[Agent, Any]:
        """What the env takes, from one of the records that `actions.decode` returns."""
        actions: dict[Agent, Any] = {}
        for name, (agents, env) in zip(self._fields, self.groups, strict=True):
            values, is_plain = record[name], type(env.action_space) is spaces.Discrete
            for place, agent in enumerate(agents):
                actions[agent] = values[place] if is_plain else records.unpack(env.action_space, values[place].copy())
        return actions

    def pack_state(self, state: Any, record: Array) -> None:
        assert self._state
        if type(state) is not np.ndarray or (state.shape, state.dtype) != self._plain[-1]:
            try:
                state = self._state.record(state, {})
            except Misfit as misfit:
                raise UsageError(
                    f"The state() of {self.name} returned {misfit}; give it a state_space that fits"
                ) from None
        record["state"] = state

    def record(self, observation: Any, info: Mapping[str, Any], ended: bool = False) -> Any:
        return observation

    def outcomes(self, rows: Array, *by_env: Any) -> Sequence[Any]:
        return [rows[name].flatten() for name in OUTCOMES]

    def served_record(self, observation: Any, info: Mapping[Any, Any] | None, caller: str) -> Any:
        """Observations and infos are dicts by agent, for the agents that are to act."""
        if not isinstance(observation, Mapping) or observation.keys() - set(self.agents):
            found = list(observation) if isinstance(observation, Mapping) else f"a {type(observation).__name__}"
            raise UsageError(f"{caller}() takes a dict of observations by agent, of {self.agents}, not {found}")
        if not isinstance(info, Mapping | None):
            raise UsageError(f"{caller}() takes a dict of infos by agent, not a {type(info).__name__}")
        if not info and any(group.env.mask_in_info for group in self.groups):
            raise UsageError(f"{self.name} says in its infos which actions are legal; pass those too")
        for agent in self.masked_agents:
            if agent in observation and masks.KEY not in ((info or {}).get(agent) or ()):
                raise UsageError(f"{agent} was trained with an {masks.KEY} in its info; pass it to {caller}() too")
        record = self.blank_record((), {}, observation)
        self.pack(observation, info or {}, record)
        return record

    def served_action(self, record: Any, observation: Any) -> Any:
        actions = self.unpack_action(record)
        return {agent: actions[agent] for agent in observation}

    def acting_streams(self, observation: Any) -> Array:
        return np.array([agent in observation for agent in self.agents])

    def served_outputs(self, outputs: dict[str, Any], observation: Any) -> dict[Any, Any]:
        """The algorithm names each output `INDEX/name`, with the agent's index."""
        found: dict[Agent, dict[str, Any]] = {agent: {} for agent in self.agents}
        for key, value in outputs.items():
            index, _, name = key.partition("/")
            found[self.agents[int(index)]][name] = value
        return {agent: found[agent] for agent in observation}

    @property
    def members(self) -> dict[str, EnvDescription]:
        return {f".{agent}": env for agents, env in self.groups for agent in agents}

    def join_members(self, inputs: list[dict[str, Any]], torch: Any) -> Batch:
        fields = [f"group{self._places[agent][0]}" for agent in self.agents]
        blanks = {name: tree_map(torch.zeros_like, own["obs"]) for name, own in zip(fields, inputs, strict=True)}
        count, rows = in_order(inputs[0]["obs"])[0].shape[0], []
        for index, (name, own) in enumerate(zip(fields, inputs, strict=True)):
            obs = Batch(blanks | {name: own["obs"]}, agent=(torch.arange(self.streams) == index).expand(count, -1))
            rows.append(Batch(obs=obs))
            if self.masked:
                mask = own.get("action_mask", obs.agent[:, :1] | True).float()
                padding = 0, self.actions.choices[0] - mask.shape[1]
                rows[-1].action_mask = torch.nn.functional.pad(mask, padding, value=1) > 0
        joined: Batch = tree_map(lambda *parts: torch.stack(parts, 1).flatten(0, 1), *rows)
        return joined

    def split_members(self, action: Any) -> list[Any]:
        columns = (action if action.ndim > 1 else action[:, None]).unflatten(0, (-1, self.streams)).unbind(1)
        pairs = zip(self.members.values(), columns, strict=True)
        return [column[:, 0] if env.actions.kind == "discrete" else column for env, column in pairs]

    def refuse_stuck(self, encoded: Any) -> None:
        if len(stuck := self.stuck(encoded)):
            agent = self.agents[stuck[0] % self.streams]
            raise UsageError(f"The action mask of {agent} allows nothing; leave out agents that have ended")

    def check_values(self, rows: Array, terminal: Array | None = None) -> None:
        unread = self._unread(rows)
        for number, (agents, env) in enumerate(self.groups):
            try:
                env.check_values(_merged(rows[str(number)]), unread[:, self._slices[number]].ravel())
            except Misfit as misfit:
                misfit.row, place = divmod(misfit.row or 0, len(agents))
                misfit.args = (f"for {agents[place]} {misfit}",)
                raise
        if self._state and self.reads_state:
            self._state.check_values(rows["state"])

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        count = len(rows)
        inputs = [env.inputs(env.encode(_merged(rows[str(i)]))) for i, (_, env) in enumerate(self.groups)]
        own = [each["obs"] for each in inputs]
        obs = Batch(agent=self._one_hot[None].repeat(count, 0).reshape(-1, self.streams))
        for number, part in enumerate(own):
            obs[f"group{number}"] = part if len(own) == 1 else self._spread(part, number, count)
        if self.reads_state:
            state = self._state.encode(rows["state"]) if self._state else _all_observations(own, count)
            obs.state = tree_map(lambda each: each.repeat(self.streams, 0), state)
        if not self.masked:
            return obs
        mask = np.ones((count, self.streams, self.actions.choices[0]), bool)
        for (agents, env), each, place in zip(self.groups, inputs, self._slices, strict=True):
            if env.masked:
                mask[:, place, : sum(env.actions.choices)] = each["action_mask"].reshape(count, len(agents), -1)
        mask[~rows["goes_on"]] = True
        return Batch(obs=obs, action_mask=_merged(mask))

    def stuck(self, encoded: Any) -> Array:
        if not self.masked:
            return np.empty(0, int)
        teams = encoded.action_mask.reshape(-1, self.streams, self.actions.choices[0])
        dead = np.zeros(teams.shape[:2], bool)
        for (_, env), place in zip(self.groups, self._slices, strict=True):
            if env.masked:
                own = _merged(teams[:, place, : sum(env.actions.choices)])
                dead[:, place] = masks.dead_ends(own, env.actions).reshape(len(teams), -1)
        return np.flatnonzero(dead)

    def to_json(self) -> dict[str, Any]:
        groups = [{"agents": agents, "env": env.to_json()} for agents, env in self.groups]
        state = None if self.state_space is None else space_to_json(self.state_space)
        return {
            "env_id": None,
            "title": self.title,
            "groups": groups,
            "state_space": state,
            "masked_agents": self.masked_agents,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> EnvDescription:
        groups = [AgentGroup(each["agents"], EnvDescription.from_json(each["env"])) for each in data["groups"]]
        state = data["state_space"]
        found = cls(data["title"], groups, None if state is None else space_from_json(state))
        found.masked_agents = data["masked_agents"]
        return found

    def check_same_spaces(self, other: EnvDescription, ours: str, theirs: str) -> None:
        found = [group.agents for group in other.groups] if isinstance(other, TeamDescription) else "a single one"
        if not isinstance(other, TeamDescription) or found != [group.agents for group in self.groups]:
            raise UsageError(
                f"{ours} is for the groups of agents {[group.agents for group in self.groups]}, but {theirs} has "
                f"{found}; choose an env with the same agents in the same order"
            )
        for (agents, env), group in zip(self.groups, other.groups, strict=True):
            env.check_same_spaces(group.env, f"{ours}, as {agents[0]},", theirs)

    def _unread(self, rows: Array) -> Array:
        """The agents whose observation nothing acts on or bootstraps from."""
        unread: Array = ~rows["goes_on"] & (rows["terminated"] | ~rows["acted"])
        return unread

    @cached_property
    def _one_hot(self) -> Array:
        return np.eye(self.streams, dtype=bool)

    def _spread(self, own: Any, number: int, count: int) -> Any:
        """A group's rows, among zeros for the other agents."""

        def spread(rows: Array) -> Array:
            teams = np.zeros((count, self.streams, *rows.shape[1:]), rows.dtype)
            teams[:, self._slices[number]] = rows.reshape(count, -1, *rows.shape[1:])
            return _merged(teams)

        return tree_map(spread, own)


class _Streams(ObservationCodec):
    """A team's observation codec. `shape` has an entry per group, and `zeros` returns whole teams."""

    def __init__(self, team: TeamDescription) -> None:
        super().__init__(team.observation_space)
        self._team = team
        shapes: Any = tuple(env.observations.shape for _, env in team.groups)
        self.shape = shapes

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        return self._team.inputs(self._team.encode(rows))["obs"]

    def zeros(self, count: int) -> Any:
        return self.encode(np.zeros(count, self._team.record_type))


def _merged(teams: Array) -> Array:
    """`[teams, agents, ...]` as `[rows, ...]`."""
    return teams.reshape(-1, *teams.shape[2:])


def _all_observations(groups: list[Any], count: int) -> Batch:
    """A row for each team. The agents' images are stacked as channels, and all else is end to end."""
    parts = [part for group in groups for _, part in leaves(group)]
    shapes = [(-1, *part.shape[2:]) if part.ndim == 4 else (-1,) for part in parts]
    return Batch(
        {str(i): part.reshape(count, *shape) for i, (part, shape) in enumerate(zip(parts, shapes, strict=True))}
    )
