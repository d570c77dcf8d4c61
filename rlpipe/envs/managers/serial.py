"""The in-process env manager."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.group import Group, check_factories
from rlpipe.envs.managers.runner import EnvFactory
from rlpipe.envs.managers.step import Step
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.settings import ManagerSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array


class SerialEnvManager(EnvManager):
    """Steps its envs one after another in this process: the fastest choice for cheap envs.

    `env_fn` holds one function for each env, and `cfg` is the config's `env.manager` section.
    """

    def __init__(
        self,
        env_fn: Sequence[EnvFactory],
        cfg: ManagerSettings | Mapping[str, Any] | None = None,
        *,
        options: EnvOptions | None = None,
    ) -> None:
        self.settings = ManagerSettings.parse(cfg, "env.manager")
        self.settings.refuse_restarts()
        self._factories = check_factories(env_fn)
        super().__init__(len(env_fn), options)
        self._group: Group | None = None

    def ask_runners(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        return self._opened().ask(method, arguments or [()] * self.num_envs)

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _describe(self) -> EnvDescription:
        self.close()  # an earlier attempt may have failed after making an env
        self._group = Group(self._factories, self.options, timeout=self.settings.timeout_in_process)
        return self._group.describe()

    def _reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        return self._opened().reset(seeds, self.changes.requests)

    def _step(self, actions: Array) -> Step:
        return (self._group or self._opened()).step(actions)

    def _opened(self) -> Group:
        description = self.description
        if self._group is None:
            self._group = Group(self._factories, self.options, 0, description, timeout=self.settings.timeout_in_process)
        return self._group
