"""Experts, an env with a cost, and a user's reward model."""

import numpy as np
import torch
from gymnasium import spaces

from tests.toys import Counter


def balance(obs):
    """For CartPole."""
    return int(obs[2] + obs[3] > 0)


def topple(obs):
    return 1 - balance(obs)


class Throttle(Counter):
    """Each of 4 steps earns the square root of the fuel that it burns, from 0 to 5, in some unit."""

    action_space = spaces.Box(0, 5, (1,))

    def __init__(self, unit=1):
        super().__init__(4)
        self.unit = unit

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, float(np.sqrt(action[0])), terminated, truncated, {"fuel": self.unit * float(action[0])}


class Offset:
    """Adds a constant, and counts the rows that it has seen."""

    def __init__(self, cfg, policy, offset=1.0):
        self.device, self.offset, self.seen = policy.device, offset, 0.0

    def learn(self, rows, rng):
        self.seen += float(rows.obs.abs().sum())
        yield {"seen": torch.tensor(self.seen)}

    def bonus(self, batch):
        return torch.full_like(batch.reward, self.offset)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Replacement(Offset):
    replaces_reward = True
