"""Step several envs in sequence: all those of the serial manager, or those of one worker process."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from rlpipe.envs.attributes import Request
from rlpipe.envs.guards import exit_error, no_exit, time_limit
from rlpipe.envs.infos import Columns, read_infos
from rlpipe.envs.managers.base import Step
from rlpipe.envs.managers.player import EnvFactory, Player
from rlpipe.envs.spaces.checks import Misfit
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import RunError, UsageError


def check_factories(env_fn: Sequence[EnvFactory]) -> list[EnvFactory]:
    if not isinstance(env_fn, Sequence) or not env_fn or not all(map(callable, env_fn)):
        raise UsageError("env_fn must be a list of functions that each make an env: [lambda: gym.make(...)] * 8")
    return list(env_fn)


class Group:
    """Envs that are created lazily and stepped in sequence, indexed from `first`. `description` is that of env 0.

    `timeout` is the seconds that an env may take to be made, or to answer anything but `step`.
    """

    def __init__(
        self,
        factories: Sequence[EnvFactory],
        first: int = 0,
        description: EnvDescription | None = None,
        new_player: Callable[[EnvFactory, int], Player] = lambda factory, index: Player(factory),
        timeout: float | None = None,
    ) -> None:
        self._factories, self._first, self._description, self._new_player = factories, first, description, new_player
        self._timeout = timeout
        self._players: list[Player] = []
        self._made: set[int] = set()  # the ids of the players' unwrapped envs
        self._steps = 0  # since `reset`, for error messages
        self._info_keys: Sequence[str] = ()

    def describe(self, reads_mask_method: bool = True, reads_state: bool = False) -> EnvDescription:
        if self._description is None:
            self._make(1)
            self._description = self._call(0, "probe", reads_mask_method, reads_state)
            self._players[0].adopt(self._description)
        return self._description

    def reset(self, seeds: Sequence[int], info_keys: Sequence[str], changes: Sequence[Request]) -> Any:
        self._info_keys = info_keys
        if changes:
            self.ask("catch_up", [(self._first + index, changes) for index in range(len(seeds))])
        obs, self._steps = np.empty(len(self._factories), self.describe().record_type), 0
        for index, first in enumerate(self.ask("reset", [(seed,) for seed in seeds])):
            obs[index] = first
        return obs

    def step(self, actions: Array) -> tuple[Step, Columns]:
        players, count = self._players, len(self._factories)
        if len(players) < count:
            raise UsageError("The envs have not started; call reset before step")
        next_obs = np.empty(count, self.describe().record_type)
        reward, terminated, truncated = np.empty(count, np.float32), np.empty(count, bool), np.empty(count, bool)
        episodes, ended, index, columns = {}, [], 0, {}
        self._steps += 1
        try:
            for index, action in enumerate(actions):
                next_obs[index], reward[index], terminated[index], truncated[index], over = players[index].step(action)
                if over:
                    ended.append(index)
            if ended or self._info_keys:
                columns = read_infos([player.info for player in players], self._info_keys, bool(ended))
            obs = next_obs.copy() if ended else next_obs
            for index in ended:
                if episode := players[index].finished():
                    episodes[self._first + index] = episode
                obs[index] = players[index].reset()
        except UsageError:
            raise
        except Misfit as misfit:
            raise RunError(misfit.report(self._name(index), self._steps)) from None
        except (Exception, SystemExit) as error:
            raise self._blame(index, error) from error
        return Step(next_obs, reward, terminated, truncated, obs, episodes), columns

    def ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every `Player`, each with its own arguments."""
        self.describe()
        self._make(len(self._factories))
        return [self._call(index, method, *arguments[index]) for index in range(len(self._players))]

    def close(self) -> None:
        self._made.clear()
        with ExitStack() as stack:
            while self._players:
                stack.callback(self._players.pop().close)

    def _make(self, count: int) -> None:
        for index in range(len(self._players), count):
            who = f"While being made, env {self._first + index}"
            with time_limit(who, self._timeout), no_exit(who):
                try:
                    player = self._new_player(self._factories[index], self._first + index)
                except UsageError:
                    raise
                except Exception as error:
                    raise RunError(f"Env {self._first + index} could not be made: {error!r}") from error
            if player.identity in self._made:
                raise UsageError(
                    "A function that makes envs returned the same env twice; each call must make a new one"
                )
            self._made.add(player.identity)
            if self._description is not None:
                player.adopt(self._description)
            self._players.append(player)

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        with time_limit(self._name(index), self._timeout):
            try:
                return getattr(self._players[index], method)(*arguments)
            except UsageError as error:
                raise UsageError(f"Env {self._first + index} cannot be used: {error}") from None
            except Misfit as misfit:
                raise UsageError(misfit.report(self._name(index), 0)) from None
            except (Exception, SystemExit) as error:
                raise self._blame(index, error) from error

    def _blame(self, index: int, error: Exception | SystemExit) -> BaseException:
        if isinstance(error, SystemExit):
            return exit_error(self._name(index), error)
        return RunError(f"{self._name(index)} raised {error!r}")

    def _name(self, index: int) -> str:
        return f"Env {self._first + index} of {self._players[index].description.name}"
