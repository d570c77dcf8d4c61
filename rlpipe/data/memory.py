"""Checks that a replay buffer or a rollout fits in memory.

The system hands out pages only as they are written, so without this a run would be killed hours in, with no message.
The estimates are lower bounds: what they refuse cannot fit, whatever else is running.
"""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.data.batch import leaves
from rlpipe.utils.errors import UsageError
from rlpipe.utils.machine import control_groups

_ROW = 26  # bytes beside the observation: an action, a reward, two flags, a stream and a link


def check_replay_fits(capacity: int, obs: Any = None, next_obs: Any = None) -> None:
    """Raise if a replay buffer cannot fit in memory.

    `obs` is one observation, if known. Without `next_obs` to compare it with, an image counts as a frame stack.
    """
    row = _ROW
    parts = {} if obs is None else dict(leaves(obs))
    following = {} if next_obs is None else dict(leaves(next_obs))
    for path, leaf in parts.items():
        depth = len(leaf) if leaf.ndim >= 3 else 1
        is_stack = depth > 1 and (path not in following or np.array_equal(leaf[1:], following[path][:-1]))
        row += leaf.nbytes // (depth if is_stack else 1) + 8 * depth + 8  # and `FramePool`'s indices
    what = f"A replay buffer of {capacity:,} transitions"
    _require(capacity * row, what, "replay_buffer_size, under policy.other.replay_buffer")


def check_rollout_fits(steps: int, envs: int, obs: Any) -> None:
    """Raise if a rollout cannot fit in memory. It holds each observation twice: as `obs` and as `next_obs`."""
    row = _ROW + 2 * sum(leaf.nbytes for _, leaf in leaves(obs))
    _require(steps * envs * row, f"A rollout of {steps * envs:,} transitions", "policy.collect.n_sample")


def memory_limit(root: Path = Path("/")) -> float:
    """The bytes that this process may use: the machine's memory, or its container's or job's share of that."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for version, group in control_groups("memory", root):
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append(int((group / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()))
    return min(limit for limit in limits if limit > 0)


def _require(needed: int, what: str, key: str) -> None:
    if needed > (limit := memory_limit()):
        raise UsageError(
            f"{what} needs at least {needed / 2**30:,.1f} GiB of memory, "
            f"but this process can have {limit / 2**30:,.1f} GiB; lower {key}"
        )
