"""The env manager for native Gymnasium vector envs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import VectorEnv

from rlpipe.envs.attributes import Request
from rlpipe.envs.episode import Episode, episodes_of
from rlpipe.envs.guards import exit_error, no_exit
from rlpipe.envs.infos import join_columns
from rlpipe.envs.managers.autoreset import Driver, Vector, driver_for
from rlpipe.envs.managers.base import EnvManager, Step, join_steps
from rlpipe.envs.managers.tensors import TensorDriver
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError

log = logging.getLogger(__name__)

T = TypeVar("T")


class VectorEnvManager(EnvManager):
    """Drives a `gymnasium.vector.VectorEnv`, in any autoreset mode. `env_fn(n)` makes one that holds `n` envs.

    `clip_rewards` clips the learner's rewards to their sign; reported episode returns stay unclipped.
    `obs_keys` are the parts of a Dict that the policy sees.
    """

    def __init__(
        self,
        env_fn: Callable[[int], Vector],
        num_envs: int,
        *,
        clip_rewards: bool = False,
        obs_keys: Sequence[str] | None = None,
    ) -> None:
        if not callable(env_fn) or not isinstance(num_envs, int) or num_envs < 1:
            raise UsageError(
                "Expected a function from a count to a vector env, and a positive num_envs, as in "
                "VectorEnvManager(lambda n: gymnasium.make_vec('CartPole-v1', n), 8)"
            )
        self._env_fn, self.num_envs, self._clip_rewards = env_fn, num_envs, clip_rewards
        self._obs_keys = obs_keys
        self._drivers: list[Driver] = []
        self._started: list[tuple[Any, dict[str, Any]]] = []
        self._on_device: TensorDriver | None = None
        self._scores, self._lengths = np.zeros(num_envs), np.zeros(num_envs, int)

    @cached_property
    def description(self) -> EnvDescription:
        self._start()
        with no_exit("The vector env"):
            return self._drivers[0].description

    def close(self) -> None:
        self._on_device = self.valid = None
        with no_exit("While closing, the vector env"), ExitStack() as stack:
            while self._drivers:
                stack.callback(self._drivers.pop().env.close)

    def reset(self, seeds: Sequence[int]) -> Any:
        self._start()
        if not (self._drivers[0].keeps_in_step or self.may_mark_rows):
            self._split()
        self._on_device, self.valid = None, None
        self._begin()
        self._make_changes()
        for driver in self._drivers:
            driver.info_keys = list(self.info_keys)
        self._started = self._drive(lambda driver, part: driver.start(part), seeds, 0)
        if not (self.may_give_tensors and self.may_mark_rows and self._drivers[0].tensor is not None):
            return super().reset(seeds)
        arguments = *self._started[0], self._clip_rewards, self._tally
        [self._on_device] = self._drive(lambda driver, _: TensorDriver(driver, *arguments), seeds, 0)
        return self._on_device.obs

    def step(self, actions: Array) -> Step:
        if (on_device := self._on_device) is None:
            return super().step(actions)
        self._steps += 1
        [step] = self._drive(lambda _, part: on_device.step(part), actions, self._steps)
        self.valid, self._columns = on_device.valid, on_device.columns
        return step

    def catch_up(self) -> list[Episode]:
        return self._on_device.catch_up() if self._on_device else []

    def _reset(self, seeds: Sequence[int]) -> Any:
        self._scores[:] = self._lengths[:] = 0
        started = iter(self._started)
        return np.concatenate(self._drive(lambda driver, _: driver.first_rows(*next(started)), seeds, 0))

    def _step(self, actions: Array) -> Step:
        if not self._drivers:
            raise UsageError("The envs have not started; call reset before step")
        results = self._drive(lambda driver, part: driver.step(part), actions, self._steps + 1)
        step, over = join_steps([step for step, _ in results]), np.concatenate([over for _, over in results])
        self.valid = self._drivers[0].valid
        self._columns = join_columns([x.columns for x in self._drivers], [x.env.num_envs for x in self._drivers])
        self._scores += step.reward
        self._lengths += 1 if self.valid is None else self.valid
        ended = np.flatnonzero(over)
        episodes = dict(zip(ended.tolist(), episodes_of(self._scores[ended], self._lengths[ended]), strict=True))
        self._scores[ended] = self._lengths[ended] = 0
        reward = np.sign(step.reward) if self._clip_rewards else step.reward
        return step._replace(reward=reward.astype(np.float32), episodes=episodes)

    def _serve(self, request: Request) -> list[Any]:
        self._start()
        return self._answers(request, self._drivers)

    def _make_changes(self) -> None:
        self._start()
        for change in self.changes.requests:
            self._answers(change, [driver for driver in self._drivers if driver.changes < change.number])

    def _answers(self, request: Request, drivers: list[Driver]) -> list[Any]:
        if len(self._drivers) > 1:  # each has one env
            drivers = [driver for driver in drivers if request.is_for(self._drivers.index(driver))]
            request = replace(request, indices=None)
        with no_exit(f"The vector env of {self.description.name}"):
            return [answer for driver in drivers for answer in driver.serve(request)]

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

    def _split(self) -> None:
        log.warning(
            "%s cannot reset one env without stepping the others, so each env gets a vector env of its own. "
            "To step them together, set may_mark_rows on the manager, and skip the rows that are not valid.",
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
        self._drivers.append(driver_for(env, self._obs_keys, self.reads_mask_method))
