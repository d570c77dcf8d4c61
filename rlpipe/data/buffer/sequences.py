"""Reading sequences of steps from replay, for recurrent policies."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch
from rlpipe.data.buffer.storage import Storage
from rlpipe.data.columns import Rows


class Sequences(NamedTuple):
    """Sequences of `length` steps with a loss, after `burn_in` steps without. None crosses an episode or a stream."""

    length: int
    burn_in: int = 0

    def around(self, storage: Storage, rows: Rows) -> Rows:
        """The first rows of the sequences that have `rows` in their middle, or that start their episodes.

        If each drawn row started a sequence, an episode's first step would be in one, and later steps in `length`.
        """
        return _follow(storage.earlier, rows, self.length // 2)[:, -1]

    def read(self, storage: Storage, starts: Rows, nstep: int = 1, gamma: float = 1.0) -> Batch:
        """Read transitions as `[sequences, length, ...]`. A sequence that ends early repeats its last one.

        The field `sequence` has their `mask`, which is false for that padding, and what a memory reads: the `window`
        of steps from the first `obs` to the last `next_obs`, and any steps `before`. `next_step` is the place of each
        transition's `next_obs` in the window.
        """
        rows = _follow(storage.later, starts, self.length + nstep - 1)
        is_real = np.diff(rows, axis=1, prepend=-1) > 0
        batch = storage.read(rows[:, : self.length].ravel(), nstep, gamma)
        del batch["row"]
        if "state" in batch:
            del batch["state"]
        batch = _by_sequence(batch, len(starts))

        next_step = np.minimum(np.arange(self.length) + nstep, is_real.sum(1, keepdims=True))
        before = _follow(storage.earlier, starts, self.burn_in)[:, ::-1]  # which ends with `starts`
        previous = np.concatenate([before[:, -2:-1] if self.burn_in else rows[:, :1], rows[:, :-1]], 1)
        batch.sequence = Batch(mask=is_real[:, : self.length].copy(), next_step=next_step)
        batch.sequence.window = _steps(storage, rows, previous, ahead=~is_real)
        if self.burn_in:
            previous = np.concatenate([before[:, :1], before[:, :-2]], 1)
            batch.sequence.before = _steps(storage, before[:, :-1], previous, np.zeros(previous.shape, bool))
        return batch


def _follow(link: Callable[[Rows], Rows], rows: Rows, count: int) -> Rows:
    """`rows`, and `count` more by following their links, as `[rows, 1 + count]`."""
    chain = [rows]
    for _ in range(count):
        chain.append(link(chain[-1]))
    return np.stack(chain, 1)


def _steps(storage: Storage, rows: Rows, previous: Rows, ahead: NDArray[np.bool_]) -> Batch:
    """What a memory reads at `rows`, each of which follows `previous` unless that is the same row.

    A step that is `ahead` is the one after its row. No state was recorded for it, so its `state` is zero.
    """
    steps = storage.columns(rows.ravel(), "state")
    if "state" in steps:
        steps.state[np.flatnonzero(ahead)] = 0
    steps.obs = storage.observations(rows.ravel(), ahead.ravel())
    steps.previous = storage.columns(previous.ravel(), "action", "reward")
    steps.linked = ((rows != previous) | ahead).ravel()
    return _by_sequence(steps, len(rows))


def _by_sequence(rows: Batch, count: int) -> Batch:
    return rows.map(lambda field: field.reshape(count, -1, *field.shape[1:]))
