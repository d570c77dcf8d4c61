"""Vector envs with known transitions, in NumPy or in torch, in each autoreset mode."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Counters(VectorEnv):
    """Env i counts from 0 to 2 + i % 3, and pays its count. Even ones then terminate, and odd ones are truncated.

    It overwrites its own observation and, as simulators on a GPU do, refuses actions in NumPy.
    """

    single_observation_space = spaces.Box(0, 9, (1,), np.float32)
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, mode="SameStep", tensors=True, final_key="final_obs", nan_at=None):
        self.num_envs, self.mode, self.tensors = num_envs, AutoresetMode(mode or "SameStep"), tensors
        self.metadata = {"autoreset_mode": self.mode} if mode else {}
        self.final_key, self.nan_at, self.calls = final_key, nan_at, 0
        index = torch.arange(num_envs)
        self.limit, self.terminates = 2 + index % 3, index % 2 == 0
        self.count, self.over = torch.zeros(num_envs, 1), torch.zeros(num_envs, dtype=torch.bool)

    def given(self, *values):
        return [each if self.tensors else each.numpy() for each in values]

    def reset(self, *, seed=None, options=None):
        self.count[torch.as_tensor(options["reset_mask"]) if options else slice(None)] = 0
        self.over.zero_()
        return *self.given(self.count), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) == self.tensors and actions.shape == (self.num_envs,)
        self.calls += 1
        self.count.add_(1).mul_(~self.over[:, None])
        reward, over = self.count[:, 0] + 100 * self.over, self.count[:, 0] == self.limit
        info = {}
        if self.mode is AutoresetMode.SAME_STEP:
            info = {self.final_key: self.given(self.count.clone())[0]} if over.any() and self.final_key else {}
            self.count[over] = 0
        else:
            self.over = over.clone()
        if self.calls == self.nan_at:
            self.count[1] = torch.nan
        return *self.given(self.count, reward, over & self.terminates, over & ~self.terminates), info


class Targets(VectorEnv):
    """One step: the observation's `goal` is the action to take, in a Box from 0 to 10, among other parts."""

    single_observation_space = spaces.Dict(goal=spaces.Box(0, 10, (1,)), colour=spaces.Discrete(3, start=1))
    single_action_space = spaces.Box(0, 10, (1,))
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.generator = torch.Generator().manual_seed(seed)
        return self.draw(), {}

    def draw(self):
        self.goal = 10 * torch.rand(self.num_envs, 1, generator=self.generator)
        return {"goal": self.goal / 10, "colour": torch.randint(1, 4, (self.num_envs,), generator=self.generator)}

    def step(self, actions):
        assert actions.dtype is torch.float32 and 0 <= actions.min() <= actions.max() <= 10
        reward, ended = -(actions - self.goal).abs()[:, 0], torch.ones(self.num_envs, dtype=torch.bool)
        return self.draw(), reward, ended, ~ended, {}


class Masked(Counters):
    """Only the action `count % 2` is allowed."""

    def mask(self):
        return {"action_mask": torch.nn.functional.one_hot(self.count[:, 0].long() % 2, 2)}

    def reset(self, **options):
        return super().reset(**options)[0], self.mask()

    def step(self, actions):
        assert ((actions == self.count[:, 0] % 2) | self.over).all()
        *results, info = super().step(actions)
        return *results, info | self.mask()


for kind in (Counters, Targets, Masked):
    gymnasium.register(f"Batched{kind.__name__}-v0", vector_entry_point=kind)
