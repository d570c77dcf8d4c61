"""The replay buffer: pushing, sampling, views and their middleware."""

import copy
from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch, expanded
from rlpipe.data.buffer.sequences import Sequences
from rlpipe.data.buffer.storage import Storage
from rlpipe.data.columns import Rows
from rlpipe.data.memory import check_replay_fits
from rlpipe.utils.errors import UsageError

_BYTES_AT_ONCE = 2**18


class BufferMiddleware(Protocol):
    """Hooks that change how one view of a replay buffer is sampled. Subclass it and override those you need.

    Rows are numbered from 0 in the order of their arrival. Keep per-row state in an array indexed by
    `rows % buffer.size`, and return it from `state_dict` so that it survives a resume.
    """

    def pushed(self, rows: Rows) -> None:
        """Called with the numbers of newly pushed rows, whichever view they were pushed through."""
        return None

    def window(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of rows that may be sampled, given that the buffer holds `start <= row < stop`."""
        return start, stop

    def allows(self, rows: Rows) -> NDArray[np.bool_]:
        """Return a boolean mask of the `rows` that may be sampled."""
        return np.ones(len(rows), bool)

    def choose(self, rows: Rows, offered: Callable[[Rows], NDArray[np.bool_]], rng: np.random.Generator) -> Rows:
        """Return the rows to sample: the uniformly drawn `rows`, or as many others that are `offered`."""
        return rows

    def sampled(self, batch: Batch) -> None:
        """Called on each sampled batch, which it may change in place. `batch.row` has the row numbers."""
        return None

    def learned(self, batch: Batch) -> None:
        """Called after training on a batch. If it had a `weight`, off-policy algorithms have added its `td_error`."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in a snapshot."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        return None


class ReplayBuffer:
    """A ring replay buffer of the newest `size` transitions. Pushing and sampling cost the same at any fill level."""

    def __init__(self, size: int, seed: int = 0) -> None:
        if not (isinstance(size, int | float | np.integer) and size >= 1 and size % 1 == 0):
            raise UsageError(f"A replay buffer's size must be a whole number of at least 1, not {size!r}")
        self.size = int(size)
        """The capacity, in transitions."""
        self.storage = Storage(self.size)
        self._middleware: list[BufferMiddleware] = []
        self._sequences: Sequences | None = None
        self._rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        """The number of rows held, whether or not this view offers them."""
        return self.storage.stop - self.storage.start

    def count(self) -> int:
        """The number of rows that can be sampled from this view now."""
        return len(self._allowed(np.arange(*self._window(self.storage.start, self.storage.stop))))

    @property
    def reach(self) -> int:
        """The most rows that this view can offer once the buffer is full."""
        return len(range(*self._window(self.storage.stop, self.storage.stop + self.size)))

    def view(self) -> Self:
        """Return a view: a buffer that shares this one's rows, and starts with no middleware."""
        view = copy.copy(self)
        view._middleware = []
        return view

    def use(self, middleware: BufferMiddleware) -> Self:
        """Add middleware to this view alone."""
        hooks = [name for name in vars(BufferMiddleware) if not name.startswith("_")]
        if missing := [name for name in hooks if not hasattr(middleware, name)]:
            raise UsageError(f"{middleware!r} lacks {', '.join(missing)}; subclass rlpipe.data.BufferMiddleware")
        self._middleware.append(middleware)
        self.storage.listeners.append(middleware.pushed)
        if len(self):
            middleware.pushed(np.arange(self.storage.start, self.storage.stop))
        return self

    def sample_sequences(self, length: int, burn_in: int = 0) -> Self:
        """Have this view give the sequence around each drawn row, as `[size, length, ...]`, for a recurrent policy.

        From now on no `next_state` is stored, since it is the next row's `state`.
        """
        if length + burn_in > self.size:
            raise UsageError(
                f"A sequence takes {length + burn_in} steps with its burn-in, but the replay buffer holds {self.size}; "
                "lower policy.learn.sequence_length and burn_in, or give it more room or data"
            )
        self._sequences, self.storage.left_out = Sequences(length, burn_in), ("next_state",)
        return self

    def push(self, batch: Batch) -> None:
        """Copy in a time-major batch, `[steps, envs, ...]`, with all of its fields. Rows not `valid` are left out."""
        self.storage.push(expanded(batch))

    def sample(
        self, size: int, *, nstep: int = 1, gamma: float = 1.0, rng: np.random.Generator | None = None
    ) -> Batch | None:
        """Sample `size` rows, without replacement unless middleware chooses them. Return None if there are too few.

        With `nstep > 1`, `reward` is the discounted sum over up to `nstep` steps of the episode, `next_obs` and
        the flags are those of the last of these steps, and `discount` is `gamma ** steps`.
        """
        rows = self.draw(size, rng)
        return None if rows is None else self.take(rows, nstep=nstep, gamma=gamma)

    def draw(self, size: int, rng: np.random.Generator | None = None) -> Rows | None:
        """Choose the rows of a sample, without reading them or counting a use. `sample` is `draw`, then `take`."""
        start, stop = self._window(self.storage.start, self.storage.stop)
        candidates, rng = size, rng or self._rng
        while size <= stop - start:
            rows = self._allowed(start + _distinct(candidates, stop - start, rng))
            if len(rows) >= size:
                rows = rows[:size]
                for middleware in self._middleware:
                    rows = middleware.choose(rows, self._offered, rng)
                return rows
            if candidates == stop - start:
                break
            candidates = min(4 * candidates, stop - start)
        return None

    def take(self, rows: Rows, *, nstep: int = 1, gamma: float = 1.0) -> Batch:
        """Read `rows` as a batch, and pass it to each middleware's `sampled`."""
        if self._sequences:
            batch = self._sequences.read(self.storage, self._sequences.around(self.storage, rows), nstep, gamma)
            batch.row = rows
        else:
            batch = self.storage.read(rows, nstep, gamma)
        for middleware in self._middleware:
            middleware.sampled(batch)
        return batch

    def batches_per_take(self, size: int) -> int:
        """How many batches of `size` rows to `take` in one call, which is faster. With middleware it is 1."""
        if self._middleware or not len(self):
            return 1
        limit = _BYTES_AT_ONCE * 8 // sum(self._sequences) if self._sequences else _BYTES_AT_ONCE
        return max(1, limit // (size * self.storage.row_bytes))

    @property
    def middleware(self) -> tuple[BufferMiddleware, ...]:
        """This view's middleware."""
        return tuple(self._middleware)

    def check_memory(self, obs: Any) -> None:
        """Raise `UsageError` if the full buffer cannot fit in the host's memory. `obs` is one observation."""
        check_replay_fits(self.size, obs)

    def learned(self, batch: Batch) -> None:
        """Pass a batch that has been trained on to the middleware, for example to update priorities."""
        for middleware in self._middleware:
            middleware.learned(batch)

    def uses(self, kind: type) -> bool:
        """Whether this view has middleware of that class."""
        return any(isinstance(each, kind) for each in self._middleware)

    @property
    def shared(self) -> dict[str, Any]:
        return {"storage": self.storage}

    def state_dict(self) -> dict[str, Any]:
        """This view's own state. The rows are the state of `storage`."""
        return {
            "rng": self._rng.bit_generator.state,
            "middleware": [each.state_dict() for each in self._middleware],
            "kinds": [type(each).__name__ for each in self._middleware],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore this view's random generator and the state of its middleware."""
        self._rng.bit_generator.state = state["rng"]
        # States are matched by class, since a setting such as `priority` or `max_use` may add or remove middleware.
        unmatched = list(self._middleware)
        for kind, saved in zip(state["kinds"], state["middleware"], strict=True):
            for index, middleware in enumerate(unmatched):
                if any(base.__name__ == kind for base in type(middleware).__mro__):
                    unmatched.pop(index).load_state_dict(saved)
                    break
        if len(self):
            for middleware in unmatched:
                middleware.pushed(np.arange(self.storage.start, self.storage.stop))

    def _window(self, start: int, stop: int) -> tuple[int, int]:
        """The intersection of the middleware's windows. Each sees all rows, so their order does not matter."""
        low, high = start, stop
        for middleware in self._middleware:
            first, last = middleware.window(start, stop)
            low, high = max(low, first), min(high, last)
        return low, high

    def _offered(self, rows: Rows) -> NDArray[np.bool_]:
        start, stop = self._window(self.storage.start, self.storage.stop)
        offered = (start <= rows) & (rows < stop)
        for middleware in self._middleware:
            offered[offered] = middleware.allows(rows[offered])
        return offered

    def _allowed(self, rows: Rows) -> Rows:
        for middleware in self._middleware:
            rows = rows[middleware.allows(rows)]
        return rows


def _distinct(count: int, limit: int, rng: np.random.Generator) -> Rows:
    """Draw `count` numbers below `limit`, uniformly and without replacement."""
    # Independent draws that happen to be distinct are such a sample, and cost half as much as `choice`.
    if 4 * count * count <= limit:  # so at most one try in eight has a repeat, and is wasted
        numbers = (rng.random(count) * limit).astype(np.int64)
        if len(set(numbers.tolist())) == count:
            return numbers
    return rng.choice(limit, count, replace=False)
