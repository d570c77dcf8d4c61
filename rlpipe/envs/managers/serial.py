"""The in-process env manager."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rlpipe.envs.managers.base import EnvManager, Step
from rlpipe.envs.managers.group import Group, check_factories
from rlpipe.envs.managers.player import EnvFactory
from rlpipe.envs.settings import ManagerSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array


class SerialEnvManager(EnvManager):
    """Steps its envs one after another in this process: the fastest choice for cheap envs.

    `env_fn` holds one function for each env, and `cfg` is the config's `env.manager` section.
    """

    def __init__(self, env_fn: Sequence[EnvFactory], cfg: Mapping[str, Any] | None = None) -> None:
        self.settings = ManagerSettings.parse(cfg, "env.manager")
        self.settings.refuse_restarts()
        self._group = Group(check_factories(env_fn), timeout=self.settings.timeout_in_process)
        self.num_envs = len(env_fn)

    @cached_property
    def description(self) -> EnvDescription:
        return self._group.describe(self.reads_mask_method, self.reads_state)

    def ask_players(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        _ = self.description
        return self._group.ask(method, arguments or [()] * self.num_envs)

    def close(self) -> None:
        self._group.close()

    def _reset(self, seeds: Sequence[int]) -> Any:
        _ = self.description
        return self._group.reset(seeds, list(self.info_keys), self.changes.requests)

    def _step(self, actions: Array) -> Step:
        step, self._columns = self._group.step(actions)
        return step
