"""Adapt a PettingZoo parallel env to the Gymnasium API, with the whole team as one actor."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.episode import RETURN
from rlpipe.envs.outcomes import as_number
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array, Space
from rlpipe.envs.teams.checks import checked_reset, checked_step, possible_agents, stranger_error, title_of
from rlpipe.envs.teams.description import Agent, AgentGroup, ByAgent, Endings, TeamDescription
from rlpipe.utils.errors import UsageError


def is_multi_agent(env: object) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv):
        return True
    return hasattr(env, "possible_agents") and callable(getattr(env, "action_space", None))


class TeamEnv(gymnasium.Env[Any, Any]):
    """A PettingZoo env as one Gymnasium env of `TeamDescription` records. Its return is the agents' mean return.

    It seeds every episode from its own `np_random`, so that a resume can replay one wherever the env keeps its state.
    """

    def __init__(self, env: Any, obs_keys: Sequence[str] | None) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        title = title_of(env)
        agents = possible_agents(env, title)
        infos = checked_reset(env, title, 0)[1]
        groups = _groups(env, agents, infos, obs_keys)
        self.team = TeamDescription(title, groups, _state_space(env))
        with_masks = [agent for group in groups if group.env.mask_in_info for agent in group.agents]
        self.team.masked_agents = [agent for agent in with_masks if masks.KEY in (infos.get(agent) or ())]
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self._returns: dict[Agent, float] = {}
        self._gone: set[Agent] = set()
        self._masked: set[Agent] = set()
        self._score = 0.0
        self._record = self.team.blank_record((), {}, ())
        self._turnover: tuple[list[Agent], Endings, list[Agent]] | None = None

    @property
    def returns_by_agent(self) -> dict[str, float]:
        """The return so far of each agent that has taken part in this episode."""
        return {f"{RETURN}{agent}": self._returns[agent] for agent in self.team.agents if agent in self._returns}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        observations, infos = checked_reset(self.env, self.team.name, int(self.np_random.integers(2**31)))
        self._returns, self._gone, self._score, self._turnover = {}, set(), 0.0, None
        self._list_agents()
        if not self._alive:
            raise UsageError(f"{self.team.name} has no agents after reset(); list those that start in its agents")
        return self._observe(observations, infos, [], {}), MeanInfo(infos)

    def step(self, actions: ByAgent) -> tuple[Any, float, bool, bool, Any]:
        acted = self._alive
        if len(self._listed) < len(actions):
            actions = {agent: actions[agent] for agent in self._listed}
        observations, rewards, terminations, truncations, infos = checked_step(self.env, actions, self.team)
        is_flagged = any(terminations.values()) or any(truncations.values())
        may_change = is_flagged or self._gone or list(self.env.agents) != self._as_listed
        ended = self._follow_agents(observations, terminations, truncations) if may_change else {}
        record = self._observe(observations, infos, acted, ended)

        column, returns, indices = record["reward"], self._returns, self.team.indices
        for agent in acted:
            column[indices[agent]] = reward = self._reward(rewards, agent)
            returns[agent] += reward
        if len(returns) > len(acted):
            for agent in returns.keys() - acted:
                column[indices[agent]] = reward = self._reward(rewards, agent)  # for `LateRewards` to move
                returns[agent] += reward
        before = self._score
        self._score = sum(returns.values()) / len(returns)
        return record, self._score - before, False, not self._alive, MeanInfo(infos)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _reward(self, rewards: ByAgent, agent: Agent) -> float:
        reward = rewards.get(agent, 0)
        if isinstance(reward, float | int | np.number):
            return float(reward)
        return as_number(reward, f"reward for {agent}", self.team.name)

    def _follow_agents(self, observations: ByAgent, terminations: ByAgent, truncations: ByAgent) -> Endings:
        """Note who has joined, ended or respawned in this step, and return those that have ended."""
        listed, ended = set(self.env.agents), {}
        for agent in self._gone & observations.keys():
            if agent in terminations and not (terminations[agent] or truncations.get(agent)):
                self._gone.remove(agent)
        for agent in self._alive:
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if terminated or truncated:
                ended[agent] = terminated, truncated
            elif agent not in listed:  # an agent that leaves without a flag has terminated
                ended[agent] = True, False
        self._gone = (self._gone | ended.keys()) & listed  # an env may go on listing an agent that has ended
        self._list_agents()
        return ended

    def _list_agents(self) -> None:
        self._as_listed, listed = list(self.env.agents), set(self.env.agents)
        self._listed = [agent for agent in self.team.agents if agent in listed]
        self._alive = [agent for agent in self._listed if agent not in self._gone]
        self._returns |= dict.fromkeys([agent for agent in self._alive if agent not in self._returns], 0.0)
        if len(self._listed) < len(listed):
            raise stranger_error(self.env, self.team)

    def _state(self) -> Any:
        try:
            return self.env.state()
        except Exception as error:
            raise UsageError(
                f"The state() of {self.team.name} raised {error!r}. It must work after every reset and step until all "
                "agents have terminated. A truncation bootstraps from it, so then it is read also once no agent is "
                "left; correct it, or use ippo"
            ) from error

    def _check_masks(self, infos: ByAgent) -> None:
        """An agent may have no mask, but one that has had a mask must keep it."""
        for agent in self._alive:
            if masks.KEY in (infos.get(agent) or ()):
                self._masked.add(agent)
            elif agent in self._masked:
                raise UsageError(f"The info of {agent} in {self.team.name} lacks {masks.KEY}; pass it at every step")

    def _observe(self, observations: ByAgent, infos: ByAgent, acted: list[Agent], ended: Endings) -> Array:
        """Pack the observations into a record. An agent that has ended without one keeps its last."""
        team, before = self.team, self._record
        if (turnover := (acted, ended, self._alive)) != self._turnover:  # otherwise the last record is written over
            self._turnover, self._record = turnover, team.blank_record(*turnover)
        try:
            seen = {agent: observations[agent] for agent in self._alive}
        except KeyError as error:
            raise UsageError(f"{team.name} gave no observation to {error}, which is in its agents; add it") from None
        for agent in ended:
            seen[agent] = observations[agent] if agent in observations else self._seen[agent]
        self._seen: dict[Agent, Any] = seen
        team.pack(seen, infos, self._record)
        if team.masked:
            self._check_masks(infos)
        if team.reads_state and team.state_space is not None:
            if self._alive or not all(terminated for terminated, _ in ended.values()):
                team.pack_state(self._state(), self._record)
            else:  # nothing bootstraps from it, and an env such as Multiwalker no longer has one
                self._record["state"] = before["state"]
        return self._record


class MeanInfo(Mapping[str, Any]):
    """Each key of the agents' infos, as the mean over those that have it."""

    def __init__(self, infos: ByAgent) -> None:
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
    if isinstance(value, float | int | np.number):
        return float(value)
    return float(np.asarray(value).item() + 0)  # adding refuses text, which `float` might parse


def _groups(env: Any, agents: list[Agent], infos: ByAgent, keys: Sequence[str] | None) -> list[AgentGroup]:
    groups: list[AgentGroup] = []
    for agent in agents:
        found = EnvDescription(None, with_keys(env.observation_space(agent), keys), env.action_space(agent))
        if not any(found == group.env for group in groups):
            groups.append(AgentGroup([], found))
        next(group for group in groups if group.env == found).agents.append(agent)
    for members, description in groups:
        witnesses = [x for x in members if x in env.agents or infos.get(x)] or env.agents  # a group may join late
        has_mask = any(masks.KEY in (infos.get(agent) or ()) for agent in witnesses)
        description.mask_in_info = has_mask and description.may_have_mask_in_info
    return groups


def _state_space(env: Any) -> Space | None:
    inner = getattr(env, "unwrapped", env)
    if not callable(getattr(inner if hasattr(inner, "state") else env, "state", None)):  # it may be data, or absent
        return None
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except Exception:  # reported once a critic reads the state
        state = 0.0
    if state is None:
        return None
    declared: Space | None = getattr(env, "state_space", None)
    return spaces.Box(-np.inf, np.inf, np.shape(state)) if declared is None else declared
