"""Small turn-based games, and opponents for them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

TICTACTOE = "pettingzoo:pettingzoo.classic.tictactoe_v3"


class Scripted(AECEnv):
    """Follows a script of moves: the mover, the rewards, and those who end. A player sees the move's number and itself.

    A player's mask is in its info, and forbids the action of its own number.
    """

    possible_agents = ("a", "b", "c")
    metadata = {"name": "scripted"}  # noqa: RUF012
    script = (
        ("a", {"c": 100}, {}),  # before c has moved
        ("a", {"a": 1}, {}),
        ("b", {"a": 2}, {}),
        ("c", {"a": 4, "b": 8}, {"b": "terminations"}),
        ("a", {"c": 16}, {}),
        ("c", {"a": 32, "c": -32}, {"a": "terminations", "c": "truncations"}),
    )

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.count, self.agent_selection = list(self.possible_agents), 0, self.script[0][0]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {"action_mask": np.arange(3) != number} for number, agent in enumerate(self.agents)}

    def observe(self, agent):
        return np.float32([self.count, self.possible_agents.index(agent)])

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            self._was_dead_step(action)
            return
        assert self.infos[self.agent_selection]["action_mask"][action]
        _, paid, ended = self.script[self.count]
        self.rewards = {agent: paid.get(agent, 0) for agent in self.agents}
        for agent, flags in ended.items():
            getattr(self, flags)[agent] = True
        self.count += 1
        self.agent_selection = self.script[self.count % len(self.script)][0]
        self._deads_step_first()


class Nim(Scripted):
    """Take one or two of five stones in turn, and win by taking the last. So the first player should take two."""

    possible_agents = ("player_0", "player_1")
    metadata = {"name": "nim"}  # noqa: RUF012

    def __init__(self, loser_gets=-1):
        self.loser_gets = loser_gets

    def observation_space(self, agent):
        return spaces.Discrete(6)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def reset(self, seed=None, options=None):
        super().reset()
        self.stones, self.agent_selection = 5, "player_0"
        self.infos = {agent: {"action_mask": [1, 1]} for agent in self.agents}

    def observe(self, agent):
        return self.stones

    def step(self, action):
        assert action <= self.stones
        mover = self.agent_selection
        self.stones -= action
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        self.infos = {agent: {"action_mask": [1, self.stones > 1]} for agent in self.agents}
        if not self.stones:
            self.rewards = {mover: 1, self.agent_selection: self.loser_gets}
            self.terminations = dict.fromkeys(self.agents, True)


def perfect(stones):
    return stones % 3 or 1


def timid(stones):
    return 1


def greedy(stones, info):
    return 2 if info["action_mask"][1] else 1


def cheat(stones):
    return 2


class Pennies(ParallelEnv):
    """For three rounds, two reds and a blue show a number at once. Blue is paid its own, less the reds' mean."""

    possible_agents = ("red_0", "red_1", "blue_0")
    metadata = {"name": "pennies"}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "blue_0" else 2)

    def reset(self, seed=None, options=None):
        self.agents, self.round = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.round += 1
        lead = float(actions["blue_0"] - (actions["red_0"] + actions["red_1"]) / 2)
        self.agents = self.agents if self.round < 3 else []
        ended = dict.fromkeys(actions, not self.agents)
        return dict.fromkeys(actions, self.round), {"red_0": -lead, "red_1": -lead, "blue_0": lead}, ended, {}, {}


def zero(obs):
    return 0


def one(obs):
    return 1
