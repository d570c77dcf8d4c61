"""Adapt envs of legacy `gym` 0.25 and 0.26 to the Gymnasium API."""

import inspect
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.records import Space


def is_legacy(env: object) -> bool:
    gym = sys.modules.get("gym")
    return gym is not None and isinstance(env, gym.Env)


class LegacyEnv(gymnasium.Env[Any, Any]):
    """Wraps a `gym` env, whose `reset` may omit the info and whose `step` may return four values or five."""

    def __init__(self, env: Any) -> None:
        for name, replacement in (("bool8", np.bool_), ("float_", np.float64)):  # gym uses what NumPy 2 removed
            vars(np).setdefault(name, replacement)
        self._env, self.spec, self.metadata = env, env.unwrapped.spec, env.metadata
        self.render_mode = getattr(env, "render_mode", None)
        self.observation_space, self.action_space = _converted(env.observation_space), _converted(env.action_space)
        self._takes = inspect.signature(env.unwrapped.reset).parameters

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        found = self._env.unwrapped.np_random
        return found if isinstance(found, np.random.Generator | np.random.RandomState) else super().np_random

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        arguments: dict[str, Any] = {"return_info": True} if "return_info" in self._takes else {}
        if "seed" in self._takes or any(each.kind is each.VAR_KEYWORD for each in self._takes.values()):
            arguments["seed"] = seed
        elif seed is not None and hasattr(self._env, "seed"):
            self._env.seed(seed)
        result = self._env.reset(**arguments)
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _has_info(self, result: Any) -> bool:
        """Whether `result` is `(observation, info)`, rather than a Tuple observation whose second part is a Dict."""
        pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return pair and not (isinstance(self.observation_space, spaces.Tuple) and result in self.observation_space)


def _converted(space: Any) -> Space:
    """Convert a `gym` space to Gymnasium's. An unsupported one is returned as it is, for the codec to report."""
    old = sys.modules["gym"].spaces
    if isinstance(space, old.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, old.Discrete):
        return spaces.Discrete(space.n, start=space.start)
    if isinstance(space, old.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if isinstance(space, old.MultiBinary):
        return spaces.MultiBinary(space.n)
    if isinstance(space, old.Tuple):
        return spaces.Tuple(map(_converted, space.spaces))
    if isinstance(space, old.Dict):
        return spaces.Dict([(key, _converted(part)) for key, part in space.spaces.items()])
    return space  # type: ignore[no-any-return]
