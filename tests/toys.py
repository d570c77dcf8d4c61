"""Tiny envs whose true values are known. Importing this module registers them, as in `tests.toys:Counter-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step number within the episode, pays 1 a step, and ends after `length` steps."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        ended = self.count >= self.length
        return self.observe(), 1.0, ended and self.terminates, ended and not self.terminates, {}

    def observe(self):
        return np.array([self.count], np.float32)


gymnasium.register("Counter-v0", Counter)


class Board(gymnasium.Env):
    """Random planes of the given shape. The action to take is whether the first number is set."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(4, 4, 6)):
        self.observation_space = spaces.Box(0, 1, tuple(shape), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.deal(), {}

    def step(self, action):
        reward = float(action == self.board.flat[0])
        return self.deal(), reward, False, False, {}

    def deal(self):
        self.board = self.np_random.integers(2, size=self.observation_space.shape).astype(np.float32)
        return self.board


gymnasium.register("Board-v0", Board, max_episode_steps=10)
