"""Where DI-engine's scripts import `ChildType` from."""

from enum import StrEnum

__all__ = ["ChildType"]


class ChildType(StrEnum):
    """Where `EnvSupervisor` runs its envs: in worker processes, or in this one."""

    PROCESS = "process"
    THREAD = "thread"
