"""CartPole and Pendulum as `TorchEnv`s. They follow Gymnasium's equations and constants, in float32."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlpipe.envs.torch_env.base import TorchEnv
from rlpipe.envs.torch_env.functions import State


class CartPole(TorchEnv):
    """`rlpipe/CartPole-v1`: balance a pole by pushing its cart left or right (Barto et al., 1983)."""

    gravity, cart_mass, pole_mass, half_length, force, seconds = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
    farthest, steepest = 2.4, math.radians(12)
    max_episode_steps = 500

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        high = np.array([2 * self.farthest, np.inf, 2 * self.steepest, np.inf], np.float32)
        self.observation_space, self.action_space = Box(-high, high), Discrete(2)

    def initial(self, count: int, generator: torch.Generator) -> State:
        return {"x": 0.1 * torch.rand(count, 4, generator=generator, device=generator.device) - 0.05}

    def transition(self, state: State, action: Tensor, generator: torch.Generator) -> State:
        _, speed, angle, spin = state["x"].unbind(1)
        sin, cos, mass = angle.sin(), angle.cos(), self.cart_mass + self.pole_mass
        leverage = self.pole_mass * self.half_length / mass
        push = (2 * action - 1) * (self.force / mass) + leverage * spin**2 * sin
        inertia = 4 / 3 * self.half_length - leverage * cos**2
        spin_change = (self.gravity * sin - cos * push) / inertia
        rates = torch.stack([speed, push - leverage * spin_change * cos, spin, spin_change], 1)
        return {"x": state["x"].add(rates, alpha=self.seconds)}

    def observation(self, state: State) -> Tensor:
        return state["x"]

    def reward(self, state: State, action: Tensor, next_state: State) -> Tensor:
        return torch.ones_like(state["x"][:, 0])

    def terminal(self, state: State) -> Tensor:
        return (state["x"][:, 0].abs() > self.farthest) | (state["x"][:, 2].abs() > self.steepest)

    def render_image(self, state: State) -> Any:
        return _drawn_by_gymnasium("CartPole-v1", state["x"].tolist())


class Pendulum(TorchEnv):
    """`rlpipe/Pendulum-v1`: swing a pendulum up, and hold it there, with a weak motor. `g` is the gravity."""

    mass, length, seconds, top_speed = 1.0, 1.0, 0.05, 8.0
    max_episode_steps = 200

    def __init__(self, render_mode: str | None = None, g: float = 10.0) -> None:
        super().__init__(render_mode)
        high = np.array([1, 1, self.top_speed], np.float32)
        self.observation_space, self.action_space, self.g = Box(-high, high), Box(-2, 2, (1,)), g

    def initial(self, count: int, generator: torch.Generator) -> State:
        angle, speed = 2 * torch.rand(2, count, generator=generator, device=generator.device) - 1
        return {"angle": math.pi * angle, "speed": speed}

    def transition(self, state: State, action: Tensor, generator: torch.Generator) -> State:
        torque = action[:, 0].clamp(-2, 2)
        change = 1.5 * self.g / self.length * state["angle"].sin() + 3 / (self.mass * self.length**2) * torque
        speed = state["speed"].add(change, alpha=self.seconds).clamp(-self.top_speed, self.top_speed)
        return {"angle": state["angle"].add(speed, alpha=self.seconds), "speed": speed}

    def observation(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["speed"]], 1)

    def reward(self, state: State, action: Tensor, next_state: State) -> Tensor:
        from_upright = (state["angle"] + math.pi) % (2 * math.pi) - math.pi
        return -(from_upright**2 + 0.1 * state["speed"] ** 2 + 0.001 * action[:, 0].clamp(-2, 2) ** 2)

    def render_image(self, state: State) -> Any:
        return _drawn_by_gymnasium("Pendulum-v1", [state["angle"].item(), state["speed"].item()])


def _drawn_by_gymnasium(env_id: str, state: list[float]) -> Any:
    with gymnasium.make(env_id, render_mode="rgb_array") as env:
        original: Any = env.unwrapped
        original.reset()
        original.state = np.array(state)
        return original.render()
