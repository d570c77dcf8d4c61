"""The bundled buffer middleware."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch
from rlpipe.data.buffer.ding import PriorityExperienceReplay
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer
from rlpipe.data.columns import Rows
from rlpipe.utils.errors import UsageError

__all__ = ["PriorityExperienceReplay", "PriorityReplay", "sample_range_view", "use_time_check"]


def use_time_check(buffer: ReplayBuffer, max_use: float | None = None) -> BufferMiddleware:
    """Buffer middleware that stops sampling a row from this view after `max_use` uses. None means no limit."""
    if max_use is not None and max_use < 1:
        raise UsageError(f"max_use must be at least 1, or None for no limit, not {max_use}")
    return _UseLimit(buffer.size, math.inf if max_use is None else max_use)


def sample_range_view(buffer: ReplayBuffer, start: int | None = None, end: int | None = None) -> BufferMiddleware:
    """Buffer middleware that samples only the slice `[start:end]`, oldest first: `start=-100` is the newest 100."""
    if not range(buffer.size)[start:end]:
        raise UsageError(f"start={start}, end={end} selects no row of a buffer of size {buffer.size}; widen the range")
    return _Range(slice(start, end))


class _UseLimit(BufferMiddleware):
    def __init__(self, size: int, max_use: float) -> None:
        self._max_use = max_use
        self._uses = np.zeros(size, np.int32)
        self._first_unspent = 0  # lets sampling skip the old rows that have reached `max_use`

    def pushed(self, rows: Rows) -> None:
        self._uses[rows % len(self._uses)] = 0
        self._skip_spent(int(rows[-1]) + 1)

    def window(self, start: int, stop: int) -> tuple[int, int]:
        return self._first_unspent, stop

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        return self._uses[rows % len(self._uses)] < self._max_use

    def sampled(self, batch: Batch) -> None:
        np.add.at(self._uses, batch.row % len(self._uses), 1)

    def state_dict(self) -> dict[str, Any]:
        return {"uses": self._uses, "first_unspent": self._first_unspent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._uses[:], self._first_unspent = state["uses"], state["first_unspent"]

    def _skip_spent(self, stop: int) -> None:
        size = len(self._uses)
        row = max(self._first_unspent, stop - size)
        while row < stop and self._uses[row % size] >= self._max_use:
            row += 1
        self._first_unspent = row


class _Range(BufferMiddleware):
    def __init__(self, part: slice) -> None:
        self._part = part

    def window(self, start: int, stop: int) -> tuple[int, int]:
        rows = range(start, stop)[self._part]
        return rows.start, rows.stop
