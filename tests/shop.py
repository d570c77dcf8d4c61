"""An unregistered env with a setting to change, numbers in its info, and variants of it."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe import framework  # whose current_task would bring torch into each worker


class Shop(gymnasium.Env):
    """Step t of 5 costs t, and only steps 2 and 4 have a `tip`. Action 1 earns the price, which is observed."""

    observation_space = spaces.Box(-100, 100, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, price=1.0, crash_file=None):
        self.price, self.level, self.crash_file = price, 0, crash_file

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.luck = 0, self.np_random.normal() * self.price
        return self.observe(), {}

    def step(self, action):
        if self.crash_file and Path(self.crash_file).exists():
            Path(self.crash_file).unlink()
            os._exit(1)
        self.time, self.luck = self.time + 1, self.luck + self.price / 10
        info = {"cost": self.time, "note": "text", "is_success": self.time == 5 and self.price > 0}
        if self.time in (2, 4):
            info["tip"] = np.float32([10 / self.time])
        return self.observe(), float(action * self.price), False, self.time == 5, info

    def observe(self):
        return np.float32([self.price, self.level, self.luck])

    def spoil(self):
        self.luck *= 0.5

    def promote(self, by=1):
        self.level += by
        return self.level


class Fixed(Shop):
    """It pays the price whatever the action."""

    def step(self, action):
        return super().step(1)


class Masked(Shop):
    """As written for sb3-contrib."""

    def action_masks(self):
        return np.array([self.time % 2 == 0, self.time % 2 == 1])

    def step(self, action):
        *results, info = super().step(action)
        return *results, {**info, "illegal": action != (self.time - 1) % 2}


class Talking(Shop):
    observation_space = spaces.Dict(numbers=Shop.observation_space, more=spaces.Discrete(2), mission=spaces.Text(9))

    def observe(self):
        return {"numbers": super().observe(), "more": 1, "mission": "sell"}


class Pendulum(Shop):
    """Gymnasium has one of this name. It draws itself unasked, and sets its own time limit."""

    def __init__(self, max_episode_steps=None):
        super().__init__(price=max_episode_steps or 1)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def broken():
    raise KeyError("stock")


def curriculum(ctx):
    """Its changes come in the middle of episodes, and its calls add up."""
    envs = framework.current_task().envs
    envs.set_attr("price", 1 + ctx.env_step / 100)
    if ctx.total_step % 3 == 0:
        envs.call("promote", by=2, indices=[1])
    framework.current_task().log("price", 1 + ctx.env_step / 100)
