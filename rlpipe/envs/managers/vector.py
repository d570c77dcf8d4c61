"""The env manager for native Gymnasium vector envs."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium.vector import VectorEnv

from rlpipe.data.batch import to_arrays
from rlpipe.envs.attributes import Request
from rlpipe.envs.blame import raised_at
from rlpipe.envs.envpool import is_envpool, seeded_pool
from rlpipe.envs.episode import Episode, episodes_of
from rlpipe.envs.guards import exit_error, no_exit
from rlpipe.envs.infos import Columns
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.driver import Driver, Vector, driver_for
from rlpipe.envs.managers.formats import DeviceFormat
from rlpipe.envs.managers.step import EnvsRestarted, Step
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.simulators.adapters import Simulator
from rlpipe.envs.simulators.kept import as_simulator
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError


class _Unfetched(NamedTuple):
    """What a step on a device leaves there for `fetch_episodes`. Each tensor has an entry for each env."""

    over: Any
    scores: Any
    lengths: Any
    faulty: Any
    info: Columns


class _Reset(NamedTuple):
    """A manager's reset of a simulator, with its arguments."""

    simulator: Simulator
    number: int
    seeds: list[int]
    tensors: bool

    @property
    def is_latest(self) -> bool:
        return self.number == self.simulator.full_resets


class VectorEnvManager(EnvManager):
    """Drives a `gymnasium.vector.VectorEnv`, in any autoreset mode. `env_fn(n)` makes one that holds `n` envs.

    `clip_rewards` clips the learner's rewards to their sign; reported episode returns stay unclipped.
    If another manager has reset the same simulator since the last `step`, the next one raises `EnvsRestarted`.
    """

    def __init__(
        self,
        env_fn: Callable[[int], Vector],
        num_envs: int,
        *,
        clip_rewards: bool = False,
        options: EnvOptions | None = None,
    ) -> None:
        if not callable(env_fn) or not isinstance(num_envs, int) or num_envs < 1:
            raise UsageError(
                "Expected a function from a count to a vector env, and a positive num_envs, as in "
                "VectorEnvManager(lambda n: gymnasium.make_vec('CartPole-v1', n), 8)"
            )
        super().__init__(num_envs, options)
        self._env_fn, self._clip_rewards = env_fn, clip_rewards
        self._driver: Driver | None = None
        self._device: DeviceFormat | None = None
        self._unfetched: list[_Unfetched] = []
        self._last_reset: _Reset | None = None  # of a simulator

    @property
    def simulator(self) -> Simulator | None:
        """The adapter of Isaac Lab's or ManiSkill's env, once such an env has been made."""
        return self._driver.env if self._driver and isinstance(self._driver.env, Simulator) else None

    def is_free(self, max_steps: int) -> bool:
        simulator, last = self.simulator, self._last_reset
        return simulator is None or (last is not None and last.is_latest) or simulator.has_run_its_course(max_steps)

    def step(self, actions: Array) -> Step:
        if (last := self._last_reset) and not last.is_latest:
            obs = self.reset(self.seeds(np.random.SeedSequence(last.seeds)), tensors=last.tensors)
            raise EnvsRestarted(list(range(self.num_envs)), obs)
        if self._device is None:
            return super().step(actions)
        step, over, scores, lengths = self._counted_step(actions)
        self._steps += 1
        obs, faulty = self._device.encode(step.obs)
        next_obs, final_is_faulty = self._device.encode(step.next_obs, step.terminated)
        reward: Any = step.reward
        faulty = ~reward.isfinite() | faulty | final_is_faulty
        self._unfetched.append(_Unfetched(over, scores, lengths, faulty, step.info))
        reward = reward.sign() if self._clip_rewards else reward
        info = {key: step.info[key] for key in self.options.info_keys}
        return self._stacked(step._replace(next_obs=next_obs, reward=reward, obs=obs, info=info))

    def fetch_episodes(self) -> list[Episode]:
        steps, self._unfetched = self._unfetched, []
        if not steps:
            return []
        *tensors, infos = zip(*steps, strict=True)
        over, scores, lengths, faulty = map(sys.modules["torch"].stack, tensors)
        if faulty.any():
            step, index = np.argwhere(to_arrays(faulty))[0]
            raise self._fault(index, self._steps - len(steps) + step + 1)
        episodes = episodes_of(scores[over], lengths[over])
        if episodes:
            self._opened().warn_of_guesses()
        if not any(infos):
            return episodes
        remaining, with_info = iter(episodes), list[Episode]()
        for ended, info in zip(to_arrays(over), infos, strict=True):
            by_env = {index: next(remaining) for index in np.flatnonzero(ended).tolist()}
            with_info += self._tally.add({key: to_arrays(each) for key, each in info.items()}, by_env).values()
        return with_info

    def close(self) -> None:
        driver, self._driver, self._device = self._driver, None, None
        self._last_reset = None
        if driver:
            with no_exit("While closing, the vector env"):
                driver.env.close()

    def _describe(self) -> EnvDescription:
        driver = self._opened()
        try:
            return driver.description
        except (UsageError, RunError):
            raise
        except SystemExit as request:
            raise exit_error("The vector env", request) from request
        except Exception as error:
            raise RunError(f"The vector env raised {error!r}{raised_at(error)}") from error

    def _reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        driver = self._opened()
        if is_envpool(driver.env):
            _ = self.description  # which resets a pool, and so must not fall to the new one
            driver.env.close()
            driver.replace_env(seeded_pool(self._env_fn, self.num_envs, seeds[0] >> 1))  # it adds each env's index
        self._make_changes()
        try:
            rows = driver.reset(seeds, tensors)
        except (Exception, SystemExit) as error:
            self._fail(error, 0)
        if simulator := self.simulator:
            self._last_reset = _Reset(simulator, simulator.full_resets, list(seeds), tensors)
        self._device = driver.format if isinstance(driver.format, DeviceFormat) else None
        self._unfetched = []
        self._lengths = driver.over * 0  # integer zeros, as an array or a tensor
        self._scores = self._lengths.double() if self._device else self._lengths.astype(float)
        return rows

    def _step(self, actions: Array) -> Step:
        step, over, scores, lengths = self._counted_step(actions)
        ended = over.nonzero()[0]
        if len(ended):
            step.episodes.update(zip(ended.tolist(), episodes_of(scores[ended], lengths[ended]), strict=True))
            self._opened().warn_of_guesses()
        reward = np.sign(step.reward) if self._clip_rewards else step.reward
        return step._replace(reward=reward.astype(np.float32))

    def _counted_step(self, actions: Any) -> tuple[Step, Any, Any, Any]:
        """Step the envs. Also return which episodes ended, and each episode's score and length with this step."""
        driver = self._driver
        if driver is None or not driver.has_started:
            raise UsageError("The envs have not started; call reset before step")
        try:
            step = driver.step(actions)
        except (Exception, SystemExit) as error:
            self._fail(error, self._steps + 1)
        scores, lengths = self._scores + step.reward, self._lengths + (1 if step.valid is None else step.valid)
        goes_on = ~driver.over
        self._scores, self._lengths = scores * goes_on, lengths * goes_on
        return step, driver.over, scores, lengths

    def _encode(self, rows: Any, terminated: Array | None = None) -> Any:
        if self._device is None:
            return super()._encode(rows, terminated)
        obs, faulty = self._device.encode(rows)
        if len(indices := np.flatnonzero(to_arrays(faulty))):
            raise self._fault(indices[0], 0)
        return obs

    def _running_episode(self, index: int) -> Episode:
        return Episode(float(self._scores[index]), int(self._lengths[index]), {})

    def _serve(self, request: Request) -> list[Any]:
        with no_exit(f"The vector env of {self.description.name}"):
            return self._opened().serve(request)

    def _make_changes(self) -> None:
        for change in self.changes.requests:
            if change.number > self._opened().changes:
                self._serve(change)

    def _opened(self) -> Driver:
        if self._driver is None:
            count = self.num_envs
            with no_exit("While being made, the vector env"):
                env = as_simulator(self._env_fn(count))
            if not isinstance(env, VectorEnv) or env.num_envs != count:
                raise UsageError(
                    f"env_fn({count}) must return a gymnasium.vector.VectorEnv of {count} envs, not {env!r}"
                )
            self._driver = driver_for(env, self.options)
        return self._driver

    def _fault(self, index: int, step: int) -> RunError:
        return RunError(
            f"Env {index} of {self.description.name}, by step {step}, returned NaN, infinity, a value outside a "
            "discrete space or a mask that allows nothing; set policy.storage to host to see the value"
        )

    def _fail(self, error: Exception | SystemExit, step: int) -> NoReturn:
        """Raise an error from the vector env as one that says where it happened."""
        who = f"The vector env of {self.description.name}"
        if isinstance(error, UsageError):
            raise error
        if isinstance(error, Misfit):
            who = who if error.row is None else f"Env {error.row} of {self.description.name}"
            raise (RunError if step else UsageError)(error.report(who, step)) from None
        if isinstance(error, SystemExit):
            raise exit_error(who, error) from error
        if isinstance(error, EOFError | ConnectionError):
            self._opened().kill_workers()
            raise RunError(
                f"{who}, at step {step}, lost a worker or a connection: {error!r}. "
                "An env may have crashed or called sys.exit; set env.manager.type to base to debug it in this process."
            ) from error
        raise RunError(f"{who}, at step {step}, raised {error!r}{raised_at(error)}") from error
