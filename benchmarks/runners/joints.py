"""A vector env in torch tensors, shaped like a robot task of Isaac Lab: thousands of arms that reach for targets."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

SIZE, HORIZON = 16, 100


class Joints(gymnasium.vector.VectorEnv):
    """An observation holds each joint's angle, speed and target, and an action its torque."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Box(-np.inf, np.inf, (3 * SIZE,)), Box(-1, 1, (SIZE,))

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.generator = num_envs, torch.Generator(device)

    def reset(self, *, seed=None, options=None):
        self.generator.manual_seed(seed)
        return self.start(), {}

    def start(self):
        drawn = torch.rand(3, self.num_envs, SIZE, generator=self.generator, device=self.generator.device)
        (self.angle, self.speed, self.target), self.steps = 2 * drawn - 1, 0
        return self.observe()

    def observe(self):
        return torch.cat([self.angle, self.speed, self.target], 1)

    def step(self, torque):
        self.speed = self.speed.lerp(2 * torque, 0.25)
        self.angle, self.steps = self.angle + self.speed / 10, self.steps + 1
        reward, obs = -(self.angle - self.target).abs().mean(1), self.observe()
        never = torch.zeros_like(reward, dtype=torch.bool)
        if self.steps < HORIZON:
            return obs, reward, never, never, {}
        return self.start(), reward, never, ~never, {"final_obs": obs}


gymnasium.register("Joints-v0", vector_entry_point=Joints)
