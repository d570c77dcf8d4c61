"""The in-process env manager."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np

from rlpipe.envs.codec import Array
from rlpipe.envs.description import EnvDescription
from rlpipe.envs.manager import EnvManager, Step
from rlpipe.envs.player import EnvFactory, Player
from rlpipe.envs.settings import ManagerSettings
from rlpipe.utils.errors import RunError, UsageError


class SerialEnvManager(EnvManager):
    """Steps its envs one after another in this process: the fastest choice for cheap envs.

    `env_fn` holds one function for each env, and `cfg` is the config's `env.manager` section.
    """

    def __init__(self, env_fn: Sequence[EnvFactory], cfg: Mapping[str, Any] | None = None) -> None:
        if not isinstance(env_fn, Sequence) or not env_fn or not all(map(callable, env_fn)):
            raise UsageError("env_fn must be a list of functions that each make an env: [lambda: gym.make(...)] * 8")
        self.settings = ManagerSettings.parse(cfg, "env.manager")
        self.num_envs = len(env_fn)
        self._factories = list(env_fn)
        self._players: list[Player] = []

    @cached_property
    def description(self) -> EnvDescription:
        self._make(1)
        return self._players[0].description

    def close(self) -> None:
        with ExitStack() as stack:
            while self._players:
                stack.callback(self._players.pop().env.close)

    def _make(self, count: int) -> None:
        for index in range(len(self._players), count):
            player = Player(self._factories[index])
            if any(player.env.unwrapped is other.env.unwrapped for other in self._players):
                raise UsageError("Two functions in env_fn returned the same env; each call must make a new one")
            self._players.append(player)

    def _reset(self, seeds: Sequence[int]) -> Array:
        self._make(self.num_envs)
        obs = self._new_observations()
        for index, (player, seed) in enumerate(zip(self._players, seeds, strict=True)):
            first, space = player.reset(seed), self.description.observation_space
            if np.shape(first) != space.shape:
                raise UsageError(
                    f"Env {index} of {self.description.name} returned an observation of shape {np.shape(first)}, "
                    f"but observation_space is {space}; make the two agree"
                )
            obs[index] = first
        return obs

    def _step(self, actions: Array) -> Step:
        next_obs, reward = self._new_observations(), np.empty(self.num_envs, np.float32)
        terminated, truncated = np.empty(self.num_envs, bool), np.empty(self.num_envs, bool)
        episodes, ended = {}, []
        index = 0
        try:
            for index, action in enumerate(actions):
                player = self._players[index]
                next_obs[index], reward[index], terminated[index], truncated[index], over = player.step(action)
                if over:
                    ended.append(index)
            obs = next_obs.copy() if ended else next_obs
            for index in ended:
                if episode := self._players[index].finished():
                    episodes[index] = episode
                obs[index] = self._players[index].reset()
        except Exception as error:
            raise RunError(f"Env {index} of {self.description.name} raised {error!r}") from error
        return Step(next_obs, reward, terminated, truncated, obs, episodes)

    def _new_observations(self) -> Array:
        space = self.description.observation_space
        return np.empty((self.num_envs, *(space.shape or ())), space.dtype)
