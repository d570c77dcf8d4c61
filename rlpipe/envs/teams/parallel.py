"""Adapt a PettingZoo parallel env to the Gymnasium API, with the whole team as one actor."""

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array, Space
from rlpipe.envs.teams.description import Agent, AgentGroup, TeamDescription
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import search_current_folder
from rlpipe.utils.lazy import require

PREFIX = "pettingzoo:"
RETURN = "return/"
"""The prefix of the keys in an episode's `info` that hold per-agent returns."""


def parallel_env(module: str, /, render_mode: str | None = None, **kwargs: Any) -> Any:
    """The env `pettingzoo:MODULE`."""
    make = getattr(importlib.import_module(module), "parallel_env")  # noqa: B009
    return make(**kwargs) if render_mode is None else make(render_mode=render_mode, **kwargs)


def check_module(module: str) -> None:
    require("pettingzoo", "pettingzoo")
    search_current_folder()
    if not re.fullmatch(r"\w+(\.\w+)*", module):
        raise UsageError(f"{PREFIX}{module} names no module; write it as in {PREFIX}mpe2.simple_spread_v4")
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"Cannot import the env's module {module}: {error}. Check its name, or install it") from None
    if not hasattr(found, "parallel_env"):
        problem = f"has only env(), so it {_TURN_BASED}" if hasattr(found, "env") else "has no parallel_env; add one"
        raise UsageError(f"The module {module} {problem}")


def is_multi_agent(env: object) -> bool:
    is_pettingzoo = any(kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__)
    return is_pettingzoo or (hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None)))


_TURN_BASED = (
    "is turn-based (AEC), and rlpipe needs agents that act at once. Use its parallel_env() if it has one, or convert "
    "it with pettingzoo.utils.conversions.aec_to_parallel, or turn_based_aec_to_parallel"
)


class TeamEnv(gymnasium.Env[Any, Any]):
    """A PettingZoo env as one Gymnasium env of `TeamDescription` records. Its return is the agents' mean return.

    It seeds every episode from its own `np_random`, so that a resume can replay one wherever the env keeps its state.
    """

    def __init__(self, env: Any, obs_keys: Sequence[str] | None) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        title = str(self.metadata.get("name") or type(getattr(env, "unwrapped", env)).__name__)
        if hasattr(type(env), "agent_iter"):
            raise UsageError(f"The env {title} {_TURN_BASED}")
        agents = list(getattr(env, "possible_agents", ()))
        if not agents or not all(isinstance(x, str | int | np.integer) for x in agents):
            raise UsageError(f"{title} needs possible_agents, a list of every name or number that an agent may have")
        infos = _reset(env, title, 0)[1]
        groups = _groups(env, [x if isinstance(x, str) else int(x) for x in agents], infos, obs_keys)
        self.team = TeamDescription(title, groups, _state_space(env))
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self._indices = {agent: index for index, agent in enumerate(self.team.agents)}
        self._returns: dict[Agent, float] = {}
        self._gone: set[Agent] = set()
        self._score = 0.0

    @property
    def returns(self) -> dict[str, float]:
        """The return so far of each agent that has taken part in this episode."""
        return {f"{RETURN}{agent}": self._returns[agent] for agent in self.team.agents if agent in self._returns}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        observations, infos = _reset(self.env, self.team.name, int(self.np_random.integers(2**31)))
        self._returns, self._gone, self._score = {}, set(), 0.0
        record = self._observe(observations, infos, [])
        if not self._alive:
            raise UsageError(f"{self.team.name} has no agents after reset(); list those that start in its agents")
        return record, _MeanInfo(infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        actions = self.team.unpack_actions(action)
        if len(self._listed) < len(actions):
            actions = {agent: actions[agent] for agent in self._listed}
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        acted, listed, ended = self._alive, set(self.env.agents), []
        for agent in acted:
            if terminations.get(agent) or truncations.get(agent) or agent not in listed:
                ended.append(agent)
        self._gone = (self._gone | set(ended)) & listed  # an env may go on listing an agent that has ended
        record = self._observe(observations, infos, ended)

        reward, terminated, truncated, did_act = (
            record[name] for name in ("reward", "terminated", "truncated", "acted")
        )
        truncated[:] = True  # an absent agent's rows, so that no return runs through them
        for agent in acted:
            index = self._indices[agent]
            reward[index], truncated[index], did_act[index] = _number(rewards.get(agent, 0)), False, True
        for agent in ended:
            truncated[self._indices[agent]] = cut = bool(truncations.get(agent))
            terminated[self._indices[agent]] = bool(terminations.get(agent)) or not cut
        for agent in self._returns:
            self._returns[agent] += _number(rewards.get(agent, 0))
        before, self._score = self._score, sum(self._returns.values()) / len(self._returns)
        return record, self._score - before, False, not self._alive, _MeanInfo(infos)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _observe(self, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any], ended: list[Agent]) -> Array:
        """Pack the observations into a record. An agent that has ended without one keeps its last."""
        team, listed = self.team, set(self.env.agents)
        if strangers := listed - self._indices.keys():
            raise UsageError(
                f"{team.name} has the agent {min(strangers, key=str)!r}, which is not among its possible_agents, "
                f"{team.agents}; list there every agent that may ever join"
            )
        self._listed = [agent for agent in team.agents if agent in listed]
        self._alive = [agent for agent in self._listed if agent not in self._gone] if self._gone else self._listed
        try:
            seen = {agent: observations[agent] for agent in self._alive}
        except KeyError as error:
            raise UsageError(f"{team.name} gave no observation to {error}, which is in its agents; add it") from None
        seen |= {agent: observations[agent] if agent in observations else self._seen[agent] for agent in ended}
        self._seen: dict[Agent, Any] = seen
        record = team.pack(seen, infos, ended)
        team.add_state(record, lambda: self.env.state())
        goes_on = record["goes_on"]
        for agent in self._alive:
            goes_on[self._indices[agent]] = True
            self._returns.setdefault(agent, 0.0)
        return record


class _MeanInfo(Mapping[str, Any]):
    """Each key of the agents' infos, as the mean over those that have it."""

    def __init__(self, infos: Mapping[Agent, Any]) -> None:
        self._infos = infos

    def __getitem__(self, key: str) -> Any:
        values = [info[key] for info in self._infos.values() if isinstance(info, Mapping) and key in info]
        if not values:
            raise KeyError(key)
        try:
            return sum(map(_number, values)) / len(values)
        except (TypeError, ValueError):
            return values[0]

    def __iter__(self) -> Iterator[str]:
        return iter({key: None for info in self._infos.values() if isinstance(info, Mapping) for key in info})

    def __len__(self) -> int:
        return len(list(iter(self)))


def _number(value: Any) -> float:
    return value if type(value) is float else float(value if np.isscalar(value) else np.asarray(value).item() + 0)  # type: ignore[arg-type]


def _reset(env: Any, title: str, seed: int) -> tuple[Mapping[Agent, Any], Mapping[Agent, Any]]:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(each, Mapping) for each in result)):
        raise UsageError(f"The reset of {title} must return observations and infos, by agent, not {result!r:.80}")
    return result


def _groups(env: Any, agents: list[Agent], infos: Mapping[Agent, Any], keys: Sequence[str] | None) -> list[AgentGroup]:
    groups: list[AgentGroup] = []
    for agent in agents:
        found = EnvDescription(None, with_keys(env.observation_space(agent), keys), env.action_space(agent))
        if not any(found == group.env for group in groups):
            groups.append(AgentGroup([], found))
        next(group for group in groups if group.env == found).agents.append(agent)
    for members, description in groups:
        witnesses = [agent for agent in env.agents if agent in members] or env.agents  # a group may join late
        has_mask = any(masks.KEY in (infos.get(agent) or ()) for agent in witnesses)
        description.mask_in_info = has_mask and description.may_have_mask_in_info
    return groups


def _state_space(env: Any) -> Space | None:
    try:
        state = env.state() if hasattr(env, "state") else None
    except NotImplementedError:
        return None
    if state is None:
        return None
    declared: Space | None = getattr(env, "state_space", None)
    return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared
