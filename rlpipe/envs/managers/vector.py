"""The env manager for native Gymnasium vector envs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlpipe.envs.managers.autoreset import Driver, Vector, driver_for
from rlpipe.envs.managers.base import EnvManager, Step, join_steps
from rlpipe.envs.managers.player import Episode
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError

log = logging.getLogger(__name__)


class VectorEnvManager(EnvManager):
    """Drives a `gymnasium.vector.VectorEnv`, in any autoreset mode. `env_fn(n)` makes one that holds `n` envs.

    `clip_rewards` clips the learner's rewards to their sign; reported episode returns stay unclipped.
    """

    def __init__(self, env_fn: Callable[[int], Vector], num_envs: int, *, clip_rewards: bool = False) -> None:
        if not callable(env_fn) or not isinstance(num_envs, int) or num_envs < 1:
            raise UsageError(
                "Expected a function from a count to a vector env, and a positive num_envs, as in "
                "VectorEnvManager(lambda n: gymnasium.make_vec('CartPole-v1', n), 8)"
            )
        self._env_fn, self.num_envs, self._clip_rewards = env_fn, num_envs, clip_rewards
        self._drivers: list[Driver] = []
        self._scores, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)

    @cached_property
    def description(self) -> EnvDescription:
        return self._start()[0].description

    def close(self) -> None:
        with ExitStack() as stack:
            while self._drivers:
                stack.callback(self._drivers.pop().env.close)

    def _reset(self, seeds: Sequence[int]) -> Any:
        self._scores[:] = self._lengths[:] = 0
        pairs = zip(self._start(), self._split(seeds), strict=True)
        return np.concatenate([driver.reset(part) for driver, part in pairs])

    def _step(self, actions: Array) -> Step:
        if not self._drivers:
            raise UsageError("The envs have not started; call reset before step")
        try:
            results = [driver.step(part) for driver, part in zip(self._drivers, self._split(actions), strict=True)]
        except UsageError:
            raise
        except Exception as error:
            raise RunError(f"The vector env of {self.description.name} raised {error!r}") from error
        step, over = join_steps([step for step, _ in results]), np.concatenate([over for _, over in results])
        self._scores += step.reward
        self._lengths += 1
        episodes = {i: Episode(float(self._scores[i]), int(self._lengths[i])) for i in np.flatnonzero(over).tolist()}
        self._scores[over] = self._lengths[over] = 0
        reward = np.sign(step.reward) if self._clip_rewards else step.reward
        return step._replace(reward=reward.astype(np.float32), episodes=episodes)

    def _split(self, values: Any) -> list[Any]:
        return [values] if len(self._drivers) == 1 else [values[i : i + 1] for i in range(self.num_envs)]

    def _start(self) -> list[Driver]:
        if not self._drivers:
            self._add(self.num_envs)
            if not self._drivers[0].keeps_in_step:
                log.warning(
                    "%s cannot reset one env without stepping the others, so each env gets a vector env of its own. "
                    "Its same-step autoreset mode, if it has one, is faster.",
                    type(self._drivers[0].env).__name__,
                )
                self.close()
                for _ in range(self.num_envs):
                    self._add(1)
        return self._drivers

    def _add(self, count: int) -> None:
        env = self._env_fn(count)
        if not isinstance(env, VectorEnv) or env.num_envs != count:
            raise UsageError(f"env_fn({count}) must return a gymnasium.vector.VectorEnv of {count} envs, not {env!r}")
        self._drivers.append(driver_for(env))
