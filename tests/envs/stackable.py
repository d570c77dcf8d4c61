"""Envs for frame stacking. They import no torch, so a worker starts quickly."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.toys import Counter

SPACES = {
    "vector": spaces.Box(1000, 1001, (2,), np.float64),
    "pixels": spaces.Box(0, 255, (6, 6, 3), np.uint8),
    "parts": spaces.Dict(
        action_mask=spaces.MultiBinary(4),
        camera=spaces.Box(0, 255, (6, 6), np.uint8),
        colour=spaces.Discrete(3),
        grid=spaces.Box(-1, 1, (2, 2)),
    ),
}


class FromTen(Counter):
    def observe(self):
        return super().observe() + 10


class Noise(gymnasium.Env):
    """Five random observations an episode. The reward is the action."""

    action_space = spaces.Discrete(4)

    def __init__(self, kind="vector"):
        self.observation_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), float(action), False, self.count == 5, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        obs = self.observation_space.sample()
        if isinstance(obs, dict):
            obs["action_mask"][self.count % 4] = 1
        return obs


class Drift(gymnasium.Env):
    """Shows a position that drifts left or right, and pays for naming the direction. Guessing earns 4.5 of 9."""

    observation_space = spaces.Box(-2, 2, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.position, self.direction = 0, self.np_random.uniform(-1, 1, 1), None
        return self.position.astype(np.float32), {}

    def step(self, action):
        reward = float(action == self.direction)
        self.count, self.direction = self.count + 1, self.np_random.integers(2)
        self.position = self.position + (0.1 if self.direction else -0.1)
        return self.position.astype(np.float32), reward, False, self.count == 10, {}
