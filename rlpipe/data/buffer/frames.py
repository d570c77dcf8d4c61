"""Storage for one observation array that keeps each observation, and each frame of a stack, once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import holds_tensors, to_arrays
from rlpipe.data.buffer.frame_stores import ArrayStore, TensorStore, frames_at, new_store, put_in_parts
from rlpipe.data.columns import Rows, take

Mask = NDArray[np.bool_]


class FramePool:
    """The `obs` and `next_obs` of every row of a ring, as indices into a pool of frames.

    An observation of three or more dimensions is taken as frames along its first axis; any other is one frame.
    Frames are shared only after comparing them, so what is read back is always what was written,
    whether or not the env really stacks frames. The frames may be on a device, while the indices stay on the host.
    """

    def __init__(self, capacity: int, example: Any) -> None:
        self._capacity = capacity
        self._shape = tuple(example.shape)
        self._depth = example.shape[0] if example.ndim >= 3 else 1
        self._frame_shape = self._shape[1:] if example.ndim >= 3 else self._shape
        self._index = np.zeros((2, capacity, self._depth), np.int32)  # of obs, then of next_obs
        self._frames = new_store(capacity, example[0] if example.ndim >= 3 else example)
        self._last_user = np.zeros(self._frames.size, np.int64)  # a frame is free once this row is evicted
        self._used = 0  # frames from here on were never handed out
        self._free: list[int] = []

    @property
    def stacked(self) -> bool:
        return self._depth > 1

    def move_like(self, column: Any) -> None:
        """Move the frames from the host to the device of `column`, if that is a tensor."""
        if isinstance(self._frames, ArrayStore) and holds_tensors(column):
            self._frames = TensorStore.copy_of(self._frames.first(self._used), self._capacity, column)
            self._last_user = np.resize(self._last_user, self._frames.size)

    def obs(self, slots: Rows) -> Any:
        return self._read(self._index[0].take(slots, axis=0))

    def next_obs(self, slots: Rows) -> Any:
        return self._read(self._index[1].take(slots, axis=0))

    def either(self, slots: Rows, ahead: Mask) -> Any:
        """Each slot's `obs`, or its `next_obs` where `ahead` is true."""
        return self._read(self._index[ahead.astype(np.intp), slots])

    def write(self, rows: Rows, slots: slice, previous: Rows, is_held: Mask, obs: Any, next_obs: Any) -> Mask:
        """Store some rows in `slots`, and return where `obs` is the `next_obs` in the slot `previous`.

        `is_held` is false where a stream has no earlier row that stays in the ring. Unless observations are
        `stacked`, `previous` may be one of `slots`.
        """
        shape = len(rows), self._depth, *self._frame_shape
        obs, next_obs = obs.reshape(shape), next_obs.reshape(shape)
        if (newest_evicted := rows[-1] - self._capacity) >= 0:
            self._evict(slots, newest_evicted)

        next_index = self._index[1, slots]
        next_index[:, -1:] = self._store(next_obs[:, -1:])
        index = self._index[1].take(previous, 0)
        follows = is_held & _same(self._frames.take(index), obs)
        if np.count_nonzero(follows) < len(rows):
            starts = np.flatnonzero(~follows)
            index[starts] = self._store(take(obs, starts))

        if self.stacked:
            next_index[:, :-1] = index[:, 1:]
            unshifted = ~_same(obs[:, 1:], next_obs[:, :-1])
            next_index[unshifted, :-1] = self._store(next_obs[unshifted, :-1])

        self._index[0, slots] = index
        users = rows.repeat(self._depth)
        self._last_user.put(next_index, users)
        self._last_user.put(index, users)  # second, so that the later row wins
        return follows

    def state_dict(self) -> dict[str, Any]:
        used = self._used
        return {
            "frames": self._frames.first(used),
            "last_user": self._last_user[:used],
            "index": self._index,
            "free": np.array(self._free, np.int32),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Views of a pool that is still in use are copied. Arrays fresh from a file are large, and are not.
        frames, self._last_user = (np.require(state[name], requirements="O") for name in ("frames", "last_user"))
        self._frames, self._used = ArrayStore(frames), len(frames)
        self._index[:], self._free = state["index"], state["free"].tolist()

    def state_since(self, first: int, slots: Rows) -> dict[str, Any]:
        """The part of the state that rows from `first` on have written. `slots` are the slots of those still held."""
        places = np.flatnonzero(self._last_user[: self._used] >= first)
        return {
            "used": self._used,
            "places": places,
            "frames": frames_at(self._frames, places),
            "last_user": self._last_user[places],
            "index": self._index[:, slots],
            "free": np.array(self._free, np.int32),
        }

    def load_since(self, slots: Rows, state: dict[str, Any]) -> None:
        self._used, self._free = state["used"], state["free"].tolist()
        if self._used > self._frames.size:
            self._grow(self._used)
        put_in_parts(self._frames, state["places"], np.asarray(state["frames"]))
        self._last_user[state["places"]], self._index[:, slots] = state["last_user"], state["index"]

    def _read(self, index: NDArray[np.int32]) -> Any:
        return self._frames.take(index).reshape(len(index), *self._shape)

    def _evict(self, slots: slice, newest: int) -> None:
        """Free the frames of `slots` that no row after `newest` uses."""
        index = self._index[:, slots]
        self._free += sorted(set(index[self._last_user.take(index) <= newest].tolist()))

    def _store(self, frames: Any) -> Rows:
        """Copy `[rows, frames, ...]` into free places, and return those."""
        count = frames.shape[0] * frames.shape[1]
        reused = min(count, len(self._free))
        places = np.arange(self._used - reused, self._used - reused + count)
        if reused:
            places[:reused] = self._free[-reused:]
            del self._free[-reused:]
        self._used += count - reused
        if self._used > self._frames.size:
            self._grow(self._used + self._used // 64)
        places = places.reshape(frames.shape[:2])
        self._frames.put(places, frames)
        return places

    def _grow(self, size: int) -> None:
        """Enlarge the pool, since episode starts need extra frames."""
        self._frames.grow(size)
        self._last_user = np.resize(self._last_user, self._frames.size)


def _same(a: Any, b: Any) -> Mask:
    """Whether each row of `a` equals that of `b`."""
    equal = (a == b).reshape(len(a), -1)
    same: Mask = np.logical_and.reduce(equal, 1) if type(equal) is np.ndarray else to_arrays(equal.all(1))
    return same
