"""How much of the machine this process may use."""

import os


def usable_cores() -> int:
    """The number of CPU cores for this process: those available, divided among the ranks on this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
