"""Hindsight replay on a goal env of your own, which pays only on success (Andrychowicz et al., 2017)."""

import gymnasium
import numpy as np
from gymnasium import spaces

import rlpipe


class BitFlipping(gymnasium.Env):
    """Flip one bit a step until all are as the goal has them."""

    def __init__(self, bits=10):
        self.bits, part = bits, spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(observation=part, achieved_goal=part, desired_goal=part)
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.reset() if (self.state == self.goal).all() else (self.observe(), {})

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        solved = self.compute_terminated(self.state, self.goal, {})
        return self.observe(), reward, solved, self.steps == self.bits, {"is_success": solved}

    def observe(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_reward(self, achieved_goal, desired_goal, info):  # for one goal or for a batch
        return -1.0 * (achieved_goal != desired_goal).any(axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool((achieved_goal == desired_goal).all())


if __name__ == "__main__":
    run = rlpipe.train({"policy": {"type": "dqn", "her": True}}, env=BitFlipping, steps=20_000)
    print(rlpipe.evaluate(run, episodes=200))
