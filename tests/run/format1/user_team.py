"""The multi-agent env behind a stored run."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Pair(ParallelEnv):
    """Two agents are each paid for naming the sign of the number that they see."""

    metadata = {"name": "pair"}  # noqa: RUF012
    possible_agents = ["left", "right"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng, self.steps, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: float(actions[agent] == (self.seen[agent][0] > 0)) for agent in self.agents}
        self.steps += 1
        agents, is_over = self.agents, self.steps == 7
        if is_over:
            self.agents = []
        infos = {agent: {} for agent in agents}
        return self.observe(), rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, is_over), infos

    def observe(self):
        self.seen = {agent: self.rng.normal(size=2).astype(np.float32) for agent in self.possible_agents}
        return dict(self.seen)
