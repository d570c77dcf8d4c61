"""Adapt a PettingZoo AEC env to the Gymnasium API, with one player's move as a step."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from rlpipe.envs.episode import RETURN
from rlpipe.envs.games.description import GameDescription
from rlpipe.envs.outcomes import as_number
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.teams.checks import possible_agents, reset_with_seed, title_of
from rlpipe.envs.teams.description import Agent
from rlpipe.envs.teams.parallel import MeanInfo
from rlpipe.utils.errors import UsageError

_ATTRIBUTES = "agents", "agent_selection", "rewards", "terminations", "truncations", "infos"


def is_turn_based(env: object) -> bool:
    return hasattr(type(env), "agent_iter")


class GameEnv(gymnasium.Env[Any, Any]):
    """A turn-based game as one Gymnasium env of `GameDescription` records. Its return is the players' mean return.

    A record has every player's reward for the move, and the observations of the next mover and of those that have
    ended. The steps with which PettingZoo retires a player are taken here, and do not count.
    """

    def __init__(self, env: Any, obs_keys: Sequence[str] | None) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        title = title_of(env)
        agents = possible_agents(env, title)
        reset_with_seed(env, title, 0)
        if absent := [name for name in _ATTRIBUTES if not hasattr(env, name)]:
            raise UsageError(f"{title} has no attribute {absent[0]} after reset(); set it there, as AEC envs do")
        self.team = GameDescription(title, agents, _seat(env, title, agents, obs_keys))
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self._returns: dict[Agent, float] = {}
        self._playing: list[Agent] = []
        self._seen: dict[Agent, Any] = {}  # each player's newest observation
        self._mover = agents[0]

    @property
    def returns_by_agent(self) -> dict[str, float]:
        """The return so far of each player that has taken part in this game."""
        return {f"{RETURN}{agent}": total for agent, total in self._returns.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        reset_with_seed(self.env, self.team.name, int(self.np_random.integers(2**31)))
        self._returns, self._playing, self._seen = {}, [], {}
        record, infos = self._go_to_next_turn([])
        if not self._playing:
            raise UsageError(f"{self.team.name} is over after reset(); have it start with a player to move")
        return record, infos

    def step(self, moves: Any) -> tuple[Any, float, bool, bool, Any]:
        team, mover = self.team, self._mover
        self.env.step(team.seat.unpack_action(moves["0"][team.indices[mover]].copy()))
        rewards = {agent: self.env.rewards.get(agent, 0) for agent in self._playing}
        record, infos = self._go_to_next_turn([mover])
        total = 0.0
        for agent, reward in rewards.items():
            if type(reward) not in (int, float):
                reward = as_number(reward, f"reward for {agent}", team.name)
            record["reward"][team.indices[agent]] = reward
            self._returns[agent] += reward
            total += reward
        return record, total / len(self._returns), False, not self._playing, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _go_to_next_turn(self, acted: list[Agent]) -> tuple[Array, MeanInfo]:
        """Retire the players that have ended, until one is to move or none is left. Return the record of that."""
        env, team = self.env, self.team
        ended: dict[Agent, tuple[bool, bool]] = {}
        infos = dict(env.infos)
        while True:
            listed, terminations, truncations = env.agents, env.terminations, env.truncations
            flags = {x: (bool(terminations.get(x)), bool(truncations.get(x))) for x in (*self._playing, *listed)}
            for agent in self._playing:
                if agent not in listed and agent not in ended:  # it has left without a last turn
                    ended[agent] = flags[agent] if any(flags[agent]) else (True, False)
            is_over = all(any(flags[agent]) for agent in listed)
            for agent in listed if is_over else [self._selected(listed, ended)]:
                self._seen[agent], infos[agent] = env.observe(agent), env.infos.get(agent)
                if any(flags[agent]):
                    ended[agent] = flags[agent]
                else:
                    self._mover = agent
            if is_over or not any(flags[env.agent_selection]):
                break
            env.step(None)

        self._playing = [] if is_over else list(listed)
        if strangers := {*self._playing, *ended} - team.indices.keys():
            raise UsageError(f"{team.name} has the player {min(strangers, key=str)!r}; list it in possible_agents")
        for agent in self._playing:
            self._returns.setdefault(agent, 0.0)
        movers = [] if is_over else [self._mover]
        if movers and team.seat.mask_in_info and masks.KEY not in (infos[self._mover] or ()):
            raise UsageError(f"The info of {self._mover} in {team.name} lacks {masks.KEY}; give it at every turn")
        record = team.blank_record(acted, ended, movers)
        team.pack({agent: self._seen[agent] for agent in (*ended, *movers) if agent in self._seen}, infos, record)
        return record, MeanInfo(infos)

    def _selected(self, listed: Sequence[Agent], retired: dict[Agent, Any]) -> Agent:
        agent: Agent = self.env.agent_selection
        if agent in retired or agent not in listed:
            raise UsageError(
                f"{self.team.name} has selected {agent!r}, which is out of the game. Have step() call "
                "self._was_dead_step(action) for a player that has ended, and select only among self.agents"
            )
        return agent


def _seat(env: Any, title: str, agents: list[Agent], keys: Sequence[str] | None) -> EnvDescription:
    """The spaces that all players share."""
    seat, *others = [
        EnvDescription(None, with_keys(env.observation_space(x), keys), env.action_space(x)) for x in agents
    ]
    for agent, other in zip(agents[1:], others, strict=True):
        if other != seat:
            raise UsageError(
                f"One network plays every seat of {title}, but {agents[0]} has {seat.observation_space} and "
                f"{seat.action_space}, and {agent} has {other.observation_space} and {other.action_space}. Pad them to "
                "equal spaces, with an action mask, and let the observation show whose seat it is"
            )
    env.observe(env.agent_selection)  # which may fill in its info
    seat.mask_in_info = seat.may_have_mask_in_info and masks.KEY in (env.infos.get(env.agent_selection) or ())
    return seat
