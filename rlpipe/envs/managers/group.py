"""Step several envs in sequence: all those of the serial manager, or those of one worker process."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import numpy as np
from gymnasium.vector import AutoresetMode

from rlpipe.envs.attributes import Request
from rlpipe.envs.blame import raised_at
from rlpipe.envs.guards import exit_error, no_exit, time_limit
from rlpipe.envs.infos import read_infos
from rlpipe.envs.managers.autoreset import Autoreset, Outcome
from rlpipe.envs.managers.runner import EnvFactory, EnvRunner
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError


def check_factories(env_fn: Sequence[EnvFactory]) -> list[EnvFactory]:
    if not isinstance(env_fn, Sequence) or not env_fn or not all(map(callable, env_fn)):
        raise UsageError("env_fn must be a list of functions that each make an env: [lambda: gym.make(...)] * 8")
    return list(env_fn)


class Group(Autoreset):
    """Envs that are created lazily and stepped in sequence, indexed from `first`. `description` is that of env 0.

    `timeout` is the seconds that an env may take to be made, or to answer anything but `step`.
    """

    mode = AutoresetMode.DISABLED

    def __init__(
        self,
        factories: Sequence[EnvFactory],
        options: EnvOptions,
        first: int = 0,
        description: EnvDescription | None = None,
        timeout: float | None = None,
    ) -> None:
        self._factories, self._options, self._first = factories, options, first
        self._description, self._timeout = description, timeout
        self._runners: list[EnvRunner] = []
        self._made: set[int] = set()  # the ids of the runners' unwrapped envs
        self._steps = 0  # since `reset`, for error messages
        self._row_type: np.dtype[Any] | None = None  # known once the envs have been reset

    def describe(self) -> EnvDescription:
        if self._description is None:
            self._make(1)
            self._description = self._call(0, "probe")
            self._runners[0].adopt(self._description)
        return self._description

    def reset(self, seeds: Sequence[int], changes: Sequence[Request]) -> Array:
        if changes:
            self.ask("catch_up", [(self._first + index, changes) for index in range(len(seeds))])
        obs = np.empty(len(seeds), self.describe().record_type)
        for index, first in enumerate(self.ask("reset", [(seed,) for seed in seeds])):
            obs[index] = first
        self._steps, self._row_type = 0, self.describe().record_type
        self._begin(obs, np.zeros(len(seeds), bool))
        return obs

    def ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every `EnvRunner`, each with its own arguments."""
        self.describe()
        self._make(len(self._factories))
        return [self._call(index, method, *arguments[index]) for index in range(len(self._runners))]

    def close(self) -> None:
        self._made.clear()
        self._row_type = None
        with ExitStack() as stack:
            while self._runners:
                stack.callback(self._runners.pop().close)

    def _advance(self, actions: Array) -> Outcome:
        if self._row_type is None:
            raise UsageError("The envs have not started; call reset before step")
        runners, count = self._runners, len(self._runners)
        obs = np.empty(count, self._row_type)
        reward, terminated, truncated = np.empty(count, np.float32), np.zeros(count, bool), np.zeros(count, bool)
        episodes, any_over, index, info = {}, False, 0, {}
        self._steps += 1
        try:
            for index, runner in enumerate(runners):
                obs[index], reward[index], terminates, truncates, over = runner.step(actions[index])
                if over:
                    terminated[index], truncated[index] = terminates, truncates
                    any_over = True
                    if not runner.between_lives:
                        episodes[self._first + index] = runner.episode()
            if any_over or self._options.info_keys:
                info = read_infos([runner.info for runner in runners], self._options.info_keys, any_over)
        except (Exception, SystemExit) as error:
            self._fail(index, error)
        ended = terminated | truncated if any_over else self._none_over
        return obs, reward, terminated, truncated, ended, episodes, info

    def _restart(self, over: Array, obs: Array) -> Array:
        obs = obs.copy()
        for index in over.nonzero()[0].tolist():
            try:
                obs[index] = self._runners[index].reset()
            except (Exception, SystemExit) as error:
                self._fail(index, error)
        return obs

    def _new_runner(self, factory: EnvFactory, index: int) -> EnvRunner:
        return EnvRunner(factory, self._options)

    def _make(self, count: int) -> None:
        for index in range(len(self._runners), count):
            who = f"While being made, env {self._first + index}"
            with time_limit(who, self._timeout), no_exit(who):
                try:
                    runner = self._new_runner(self._factories[index], self._first + index)
                except UsageError:
                    raise
                except Exception as error:
                    raise RunError(
                        f"Env {self._first + index} could not be made: {error!r}{raised_at(error)}"
                    ) from error
            if runner.identity in self._made:
                raise UsageError(
                    "A function that makes envs returned the same env twice; each call must make a new one"
                )
            self._made.add(runner.identity)
            if self._description is not None:
                runner.adopt(self._description)
            self._runners.append(runner)

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        with time_limit(self._name(index), self._timeout):
            try:
                return getattr(self._runners[index], method)(*arguments)
            except UsageError as error:
                raise UsageError(f"Env {self._first + index} cannot be used: {error}") from None
            except Misfit as misfit:
                raise UsageError(misfit.report(self._name(index), 0)) from None
            except (Exception, SystemExit) as error:
                raise self._blame(index, error) from error

    def _fail(self, index: int, error: Exception | SystemExit) -> NoReturn:
        """Raise an error from a step as one that names the env."""
        if isinstance(error, UsageError):
            raise error
        if isinstance(error, Misfit):
            raise RunError(error.report(self._name(index), self._steps)) from None
        raise self._blame(index, error) from error

    def _blame(self, index: int, error: Exception | SystemExit) -> BaseException:
        if isinstance(error, SystemExit):
            return exit_error(self._name(index), error)
        return RunError(f"{self._name(index)} raised {error!r}{raised_at(error)}")

    def _name(self, index: int) -> str:
        return f"Env {self._first + index} of {self._runners[index].description.name}"
