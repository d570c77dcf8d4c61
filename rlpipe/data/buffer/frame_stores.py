"""The memory behind a frame pool. It grows without holding a second copy of the frames."""

from typing import Any

import numpy as np

from rlpipe.data.batch import holds_tensors, to_arrays
from rlpipe.data.columns import like, put, take, zeros
from rlpipe.utils.arrays import Deferred

_BYTES_AT_ONCE = 2**24


class ArrayStore:
    """Frames in one NumPy array, which is resized in place."""

    def __init__(self, array: Any) -> None:
        self._array, self.size = array, len(array)

    def take(self, places: Any) -> Any:
        return self._array.take(places, axis=0)

    def put(self, places: Any, frames: Any) -> None:
        self._array[places] = frames

    def grow(self, size: int) -> None:
        shape, self.size = (size, *self._array.shape[1:]), size
        try:
            self._array.resize(shape)
        except ValueError:  # someone holds a view, which must stay valid
            self._array = np.resize(self._array, shape)

    def first(self, count: int) -> Any:
        """The first `count` frames, for a snapshot."""
        return self._array[:count]


class TensorStore:
    """Frames in a few tensors on one device. A tensor cannot be resized without a copy, so growing adds another."""

    def __init__(self, size: int, example: Any) -> None:
        self.size = size + size // 64  # room for the extra frames of episode starts, so that one block is often enough
        self._blocks = {0: zeros(self.size, example)}  # by the place of the first frame

    @classmethod
    def copy_of(cls, frames: Any, size: int, column: Any) -> "TensorStore":
        """A store for at least `size` frames on the device of `column`, which starts with an array's `frames`."""
        store = cls(max(size, len(frames)), like(column, np.zeros(frames.shape[1:], frames.dtype)))
        put_in_parts(store, np.arange(len(frames)), frames)
        return store

    def take(self, places: Any) -> Any:
        first = self._blocks[0]
        if len(self._blocks) == 1:
            return take(first, places)
        frames = take(first, np.minimum(places.ravel(), len(first) - 1))
        for block, at, rows in self._parts(places):
            if block is not first:
                put(frames, at, take(block, rows))
        return frames.reshape(*places.shape, *first.shape[1:])

    def put(self, places: Any, frames: Any) -> None:
        frames = frames.reshape(places.size, *self._blocks[0].shape[1:])
        for block, at, rows in self._parts(places):
            put(block, rows, frames if len(at) == places.size else take(frames, at))

    def grow(self, size: int) -> None:
        more = max(size - self.size, self.size // 8)  # each block costs a few kernels in every read
        self._blocks[self.size] = zeros(more, self._blocks[0][0])
        self.size += more

    def first(self, count: int) -> Any:
        """The first `count` frames, for a snapshot."""
        return frames_at(self, np.arange(count))

    def _parts(self, places: Any) -> list[tuple[Any, Any, Any]]:
        """For each block that holds some of `places`: the block, their positions in `places`, and their rows in it."""
        flat, parts = places.ravel(), []
        for start, block in self._blocks.items():
            if len(at := np.flatnonzero((start <= flat) & (flat < start + len(block)))):
                parts.append((block, at, flat[at] - start))
        return parts


FrameStore = ArrayStore | TensorStore


def new_store(size: int, example: Any) -> FrameStore:
    """A store for at least `size` frames like `example`."""
    return TensorStore(size, example) if holds_tensors(example) else ArrayStore(zeros(size, example))


def put_in_parts(store: FrameStore, places: Any, frames: Any) -> None:
    """Store a large array a little at a time, so that a device never holds it twice."""
    step = max(1, _BYTES_AT_ONCE // max(1, frames[:1].nbytes))
    for start in range(0, len(frames), step):
        store.put(places[start : start + step], frames[start : start + step])


def frames_at(store: FrameStore, places: Any) -> Deferred:
    """Some frames, for a snapshot, which reads a few at a time."""
    return Deferred.of_rows(len(places), lambda rows: to_arrays(store.take(places[rows])))
