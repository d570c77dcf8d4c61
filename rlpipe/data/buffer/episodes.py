"""Where the episode of each row of a replay buffer ends."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.buffer.storage import Storage
from rlpipe.data.columns import Rows


class EpisodeIndex:
    """Finds any later step of a row's episode in constant time, once that episode is over.

    Streams interleave in the storage, so each finished episode's rows are listed side by side in a ring of their own.
    All of this follows from the storage, so a snapshot need not hold it.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage, self._capacity = storage, storage.capacity
        self._under_way: dict[int, deque[int]] = {}
        # While a row is held, at most `capacity` older rows and `capacity` newer ones can be listed after it.
        self._listed = np.zeros(2 * storage.capacity, np.int64)
        self._count = 0
        self._place = np.zeros(storage.capacity, np.int64)
        self._steps_left = np.zeros(storage.capacity, np.int64)

    def add(self, rows: Rows) -> None:
        """Index newly pushed rows."""
        self._steps_left[rows % self._capacity] = 0
        streams, ended = self._storage.streams_and_ends(rows)
        for row, stream, is_last in zip(rows.tolist(), streams.tolist(), ended.tolist(), strict=True):
            if stream in self._under_way and not self._storage.follows(self._under_way[stream][-1], row):
                self._finish(stream)
            self._under_way.setdefault(stream, deque(maxlen=self._capacity)).append(row)
            if is_last:
                self._finish(stream)

    def steps_left(self, rows: Rows) -> NDArray[np.int64]:
        """The steps from each row to its episode's end, both included. 0 while the episode is under way."""
        return self._steps_left[rows % self._capacity]

    def later(self, rows: Rows, steps: NDArray[np.int64]) -> Rows:
        """The rows that came so many steps after these, which must be fewer than `steps_left`."""
        return self._listed[(self._place[rows % self._capacity] + steps) % len(self._listed)]

    def _finish(self, stream: int) -> None:
        rows = np.array(self._under_way.pop(stream))
        rows = rows[rows >= self._storage.start]
        slots, places = rows % self._capacity, self._count + np.arange(len(rows))
        self._listed[places % len(self._listed)] = rows
        self._place[slots], self._steps_left[slots] = places, np.arange(len(rows), 0, -1)
        self._count += len(rows)
