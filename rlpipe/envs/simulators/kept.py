"""The simulators that this process keeps open, since making one is slow, or possible only once.

A shared one serves every manager of its task until the process ends. A spare one was made to learn the spaces, and
waits for the first manager that needs it.
"""

from dataclasses import dataclass
from typing import Any

from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.simulators.adapters import IsaacLab, Simulator, adapter_for
from rlpipe.utils.errors import UsageError


@dataclass
class Kept:
    simulator: Simulator
    task: object
    """The env, arguments and wrappers from which it was made. None if a script's own manager made it."""
    has_own_size: bool = False
    """Whether its function takes no `num_envs`, and chose the number itself."""


_shared: list[Kept] = []
_spare: list[Kept] = []


def as_simulator(env: Any, settings: EnvSettings | None = None, *, has_own_size: bool = False) -> Any:
    """Adapt a batched env, and share it if it cannot be made again. Return any other env unchanged."""
    if (adapter := adapter_for(env)) is None:
        return env
    for each in _shared:
        if each.simulator.env is env:
            return each.simulator
    simulator = adapter(env)
    if adapter is IsaacLab or has_own_size:
        simulator.is_kept = True
        _shared.append(Kept(simulator, None if settings is None else _task(settings), has_own_size))
    return simulator


def shared(settings: EnvSettings) -> Kept | None:
    return next((each for each in _shared if each.task == _task(settings)), None)


def take(settings: EnvSettings, count: int) -> Simulator | None:
    """Return the task's shared simulator, or else hand over a spare one of that size."""
    if found := shared(settings):
        return found.simulator
    if not (_spare and _spare[0].task == _task(settings) and _spare[0].simulator.num_envs == count):
        return None
    simulator = _spare.pop().simulator
    simulator.is_kept = False
    return simulator


def keep_as_spare(simulator: Simulator, settings: EnvSettings) -> None:
    if not simulator.is_kept:
        close_spare()
        simulator.is_kept = True
        _spare.append(Kept(simulator, _task(settings)))


def close_spare() -> None:
    if _spare:
        simulator = _spare.pop().simulator
        simulator.is_kept = False
        simulator.close()


def refuse_second_isaac_lab(wanted: str) -> None:
    for each in _shared:
        if isinstance(each.simulator, IsaacLab):
            name = getattr(each.simulator.spec, "id", "another task")
            raise UsageError(
                f"A process can make only one Isaac Lab env, and this one has made {each.simulator.num_envs} envs of "
                f"{name}. Start a new process for {wanted}"
            )


def _task(settings: EnvSettings) -> object:
    """A module's `module:Id` and the bare id are one task."""
    env = getattr(settings.env_id, "factory", None) or (settings.env_id or "").rpartition(":")[2]
    return env, repr(settings.kwargs), repr(settings.wrappers)
