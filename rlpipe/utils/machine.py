"""Detect the machine's CPU cores and features, and the cgroup limits on this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The number of CPU cores for this process: those available, divided among the ranks on this machine.

    A container's CPU quota is rounded down, since one thread too many gets all of them throttled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for version, group in control_groups("cpu", root):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # a file is absent, or says "max"
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                cores = min(cores, quota // period)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@cache
def cpu_features() -> frozenset[str]:
    """The processor's vendor and flags, as Linux names them. On another system, none."""
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return frozenset(word for x in lines if x.startswith(("flags", "vendor_id")) for word in x.split()[2:])
    return frozenset()


def control_groups(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The cgroup version and the folder of this process's group for `controller`, and of each group above it."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                version, mount = (1, controller) if controllers else (2, "")
                group = Path(path.lstrip("/"))
                yield from ((version, root / "sys/fs/cgroup" / mount / each) for each in (group, *group.parents))
