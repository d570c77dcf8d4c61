"""The env that DI-engine's `pendulum` is with `continuous=False`. Importing this module registers it."""

from typing import Any

import gymnasium
import numpy as np

_TORQUES = np.linspace([-2.0], [2.0], 11, dtype=np.float32)


def _make(**options: Any) -> gymnasium.Env[Any, Any]:
    actions: Any = gymnasium.spaces.Discrete(len(_TORQUES))
    env = gymnasium.make("Pendulum-v1", **options).unwrapped
    return gymnasium.wrappers.TransformAction(env, _TORQUES.__getitem__, actions)


gymnasium.register("DiscretePendulum-v1", _make, max_episode_steps=200)
