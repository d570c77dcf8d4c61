"""The env manager for native Gymnasium vector envs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv

from rlpipe.envs.guards import exit_error, no_exit
from rlpipe.envs.managers.autoreset import Driver, Vector, driver_for
from rlpipe.envs.managers.base import EnvManager, Step, join_steps
from rlpipe.envs.managers.player import Episode
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        self._start()
        with no_exit("The vector env"):
            return self._drivers[0].description

    def close(self) -> None:
        with no_exit("While closing, the vector env"), ExitStack() as stack:
            while self._drivers:
                stack.callback(self._drivers.pop().env.close)

    def _reset(self, seeds: Sequence[int]) -> Any:
        self._scores[:] = self._lengths[:] = 0
        self._start()
        return np.concatenate(self._drive(lambda driver, part: driver.reset(part), seeds, 0))

    def _step(self, actions: Array) -> Step:
        if not self._drivers:
            raise UsageError("The envs have not started; call reset before step")
        results = self._drive(lambda driver, part: driver.step(part), actions, self._steps + 1)
        step, over = join_steps([step for step, _ in results]), np.concatenate([over for _, over in results])
        self._scores += step.reward
        self._lengths += 1
        episodes = {i: Episode(float(self._scores[i]), int(self._lengths[i])) for i in np.flatnonzero(over).tolist()}
        self._scores[over] = self._lengths[over] = 0
        reward = np.sign(step.reward) if self._clip_rewards else step.reward
        return step._replace(reward=reward.astype(np.float32), episodes=episodes)

    def _drive(self, call: Callable[[Driver, Any], T], values: Any, step: int) -> list[T]:
        """Call each driver with its envs' share of `values`, and name the env in any failure."""
        name, is_split = self.description.name, len(self._drivers) > 1
        results: list[T] = []
        try:
            for index, driver in enumerate(self._drivers):
                results.append(call(driver, values[index : index + 1] if is_split else values))
        except UsageError:
            raise
        except Misfit as misfit:
            row = len(results) if is_split else misfit.row
            who = f"The vector env of {name}" if row is None else f"Env {row} of {name}"
            raise (RunError if step else UsageError)(misfit.report(who, step)) from None
        except (EOFError, ConnectionError) as error:
            self._drivers[len(results)].kill_workers()
            raise RunError(
                f"The vector env of {name}, at step {step}, lost a worker or a connection: {error!r}. "
                "An env may have crashed or called sys.exit; set env.manager.type to base to debug it in this process."
            ) from error
        except SystemExit as request:
            raise exit_error(f"The vector env of {name}", request) from request
        except Exception as error:
            raise RunError(f"The vector env of {name}, at step {step}, raised {error!r}") from error
        return results

    def _start(self) -> None:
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

    def _add(self, count: int) -> None:
        with no_exit("While being made, the vector env"):
            env = self._env_fn(count)
        if not isinstance(env, VectorEnv) or env.num_envs != count:
            raise UsageError(f"env_fn({count}) must return a gymnasium.vector.VectorEnv of {count} envs, not {env!r}")
        self._drivers.append(driver_for(env))
