"""Goal envs."""

import gymnasium
import numpy as np
from gymnasium import spaces

from examples.bit_flipping import BitFlipping


def goal_space(part):
    return spaces.Dict(observation=part, achieved_goal=part, desired_goal=part)


class FourBits(BitFlipping):
    def __init__(self):
        super().__init__(bits=4)


class Reach(gymnasium.Env):
    """Steer a point to within 0.1 of a goal, and keep it there."""

    observation_space = goal_space(spaces.Box(-9, 9, (2,), np.float64))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.steps = self.np_random.uniform(-1, 1, (2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + 0.3 * action, self.steps + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, self.steps == 12, {"is_success": reward == 0}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.1)
