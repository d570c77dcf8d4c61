"""Prioritised experience replay (Schaul et al., 2016), as buffer middleware."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch
from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer
from rlpipe.data.columns import Rows
from rlpipe.utils.errors import UsageError

Floats = NDArray[np.float64]

_FAN_OUT = 32  # children of a node. With NumPy a level costs much the same whatever its width, so the tree is shallow.
_MIN_PRIORITY = 1e-6  # the lowest priority, so that a row with zero TD error can still be sampled


class PriorityReplay(BufferMiddleware):
    """Prioritised experience replay (PER): sample rows with replacement, in proportion to `priority ** alpha`.

    A new row gets the highest priority so far. Each batch gets an importance-sampling `weight` of
    `(least probability / probability) ** beta`. `beta` rises to 1 over `anneal_step` batches.
    """

    def __init__(self, buffer: ReplayBuffer, alpha: float = 0.6, beta: float = 0.4, anneal_step: int = 0) -> None:
        if not (0 <= alpha <= 2 and 0 <= beta <= 1):
            raise UsageError(f"alpha must be from 0 to 2 and beta from 0 to 1, not {alpha} and {beta}")
        self._storage, self._size = buffer.storage, buffer.size
        self._alpha, self._beta, self._anneal_step = alpha, beta, anneal_step
        self._tree = _SumTree(buffer.size)
        self._highest, self._batches = 1.0, 0

    def pushed(self, rows: Rows) -> None:
        """Give new rows the highest priority so far."""
        self._tree.set(rows % self._size, np.full(len(rows), self._highest))

    def choose(self, rows: Rows, offered: Callable[[Rows], NDArray[np.bool_]], rng: np.random.Generator) -> Rows:
        """Replace the uniform draw with as many `offered` rows, sampled by priority."""
        count, start, stop = len(rows), self._storage.start, self._storage.stop
        tries = count
        while tries <= 4 * (stop - start):
            drawn = start + (self._tree.find(rng.random(tries)) - start) % self._size
            drawn = drawn[offered(drawn)]
            if len(drawn) >= count:
                return drawn[:count]
            tries *= 4
        rows = np.arange(start, stop)  # other middleware hide nearly all of the priority
        probabilities = self._tree.values[rows % self._size] * offered(rows)
        return rng.choice(rows, count, p=probabilities / probabilities.sum())

    def sampled(self, batch: Batch) -> None:
        """Add the importance-sampling `weight` to the batch, and anneal `beta`."""
        annealed = min(1, self._batches / self._anneal_step) if self._anneal_step else 0
        beta = self._beta + (1 - self._beta) * annealed
        batch.weight = ((self._tree.least / self._tree.values[batch.row % self._size]) ** beta).astype(np.float32)
        self._batches += 1

    def learned(self, batch: Batch) -> None:
        """Update priorities from the batch's `td_error`, if it has one."""
        if "td_error" in batch:
            self.set_priorities(batch.row, batch.td_error)

    def set_priorities(self, rows: Rows, priorities: NDArray[np.floating]) -> None:
        """Set the priorities of `rows`. Evicted rows and non-finite priorities are skipped."""
        held = (rows >= self._storage.start) & np.isfinite(priorities)  # the trainer reports an error that is NaN
        values = np.maximum(priorities[held].astype(np.float64), _MIN_PRIORITY) ** self._alpha
        self._tree.set(rows[held] % self._size, values)
        self._highest = float(values.max(initial=self._highest))

    def state_dict(self) -> dict[str, Any]:
        """Return the priorities and the progress of annealing."""
        held = self._tree.values[: min(self._storage.stop, self._size)]
        return {"values": held, "highest": self._highest, "batches": self._batches, "alpha": self._alpha}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the priorities, adjusted if `alpha` has changed."""
        power = self._alpha / state["alpha"] if state["alpha"] else 1  # the saved values are `priority ** alpha`
        self._tree.set(np.arange(len(state["values"])), state["values"] ** power)
        self._highest, self._batches = state["highest"] ** power, state["batches"]


class _SumTree:
    """A sum tree and a min tree. Each node is recomputed from its children, so rounding errors do not build up."""

    def __init__(self, size: int) -> None:
        nodes = [math.ceil(size / _FAN_OUT)]
        while nodes[-1] > 1:
            nodes.append(math.ceil(nodes[-1] / _FAN_OUT))
        self._sums = [np.zeros((count, _FAN_OUT)) for count in nodes]  # a row holds the children of one node
        self._minima = [np.full((count, _FAN_OUT), np.inf) for count in nodes]
        self.values = self._sums[0].reshape(-1)

    @property
    def least(self) -> float:
        return float(self._minima[-1].min())

    def set(self, places: Rows, values: Floats) -> None:
        sums = minima = values
        for level_sums, level_minima in zip(self._sums, self._minima, strict=True):
            level_sums.reshape(-1)[places], level_minima.reshape(-1)[places] = sums, minima
            places = np.unique(places // _FAN_OUT)
            sums, minima = level_sums[places].sum(1), level_minima[places].min(1)

    def find(self, fractions: Floats) -> Rows:
        """The leaf indices at these fractions of the cumulative sum."""
        places, each = np.zeros(len(fractions), np.int64), np.arange(len(fractions))
        targets = fractions * self._sums[-1].sum()
        for level in reversed(self._sums):
            children = level[places]
            ends = children.cumsum(1)
            # Rounding must not carry a target past the last child that has a value.
            child = (ends > np.minimum(targets, np.nextafter(ends[:, -1], 0))[:, None]).argmax(1)
            targets = np.maximum(targets - (ends[each, child] - children[each, child]), 0)
            places = places * _FAN_OUT + child
        return places
