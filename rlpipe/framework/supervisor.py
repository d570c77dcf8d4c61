"""Where DI-engine's scripts import `ChildType` from."""

from enum import StrEnum

__all__ = ["ChildType"]


class ChildType(StrEnum):
    """Where `EnvSupervisor` runs its envs: in worker processes, or in this one."""

    PROCESS = "process"
    """Run the envs in worker processes."""
    THREAD = "thread"
    """Run the envs one after another in this process."""
