"""Playing one env episode after episode. Every manager that holds single envs does so through this."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from rlpipe.envs.adapter import EnvAdapter

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]


class Episode(NamedTuple):
    """A finished episode."""

    score: float
    length: int


class Player:
    def __init__(self, factory: EnvFactory) -> None:
        env = factory()
        adapter = env if isinstance(env, EnvAdapter) else EnvAdapter(env)
        self.env, self.description = adapter.env, adapter.description
        self._score, self._length = 0.0, 0

    def reset(self, seed: int | None = None) -> Any:
        self._score, self._length = 0.0, 0
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Episode | None]:
        """Step once. After an episode's end, the caller copies the observation and then calls `reset`."""
        obs, reward, terminated, truncated, _ = self.env.step(action)
        reward = float(reward)
        self._score += reward
        self._length += 1
        episode = Episode(self._score, self._length) if terminated or truncated else None
        return obs, reward, terminated, truncated, episode
