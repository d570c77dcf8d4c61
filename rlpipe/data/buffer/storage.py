"""The ring of rows behind a replay buffer and all its views."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, leaves, tree_map
from rlpipe.data.buffer.frames import FramePool, Rows
from rlpipe.data.memory import check_replay_fits
from rlpipe.functional.returns import n_step_return
from rlpipe.utils.errors import UsageError

REQUIRED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "stream")


class Storage:
    """Transitions in arrays, allocated at the first push.

    Rows are numbered in the order of their arrival, and row `r` lives in slot `r % capacity`.
    Each row links to the next step of its episode, whichever push brings that.
    """

    writer = "data_pusher, or gae_estimator with the buffer"  # for the scheduler's message when nothing fills it

    def __init__(self, capacity: int) -> None:
        check_replay_fits(capacity)
        self.capacity = capacity
        self.stop = 0
        """The number that the next row will get."""
        self.row_bytes = 0
        """The size of one sampled transition."""
        self.listeners: list[Callable[[Rows], None]] = []
        self._columns = Batch()
        self._pools: Any = None  # a FramePool, or a Batch of them for nested observations
        self._layout: dict[str, tuple[int, ...]] = {}
        self._successor = np.zeros(capacity, np.int64)  # 0 for none: row 0 follows no row
        self._open_episodes: dict[int, int] = {}  # stream -> its newest row

    def __str__(self) -> str:
        return "the replay buffer"

    @property
    def start(self) -> int:
        """The number of the oldest row held."""
        return max(0, self.stop - self.capacity)

    @property
    def nbytes(self) -> int:
        arrays = [self._successor, *(leaf for _, leaf in leaves(Batch(self._columns, obs=self._pools)))]
        return sum(array.nbytes for array in arrays if array is not None)

    def push(self, batch: Batch) -> None:
        self._check(batch)
        if not batch.stream.size:
            return
        if self._pools is None:
            self._allocate(batch[0, 0])
        first, (steps, envs) = self.stop, batch.reward.shape
        rows, stacked = batch.flatten(), any(pool.stacked for _, pool in leaves(self._pools))
        size = min(self.capacity, envs if stacked else steps * envs)
        for at in range(0, steps * envs, size):
            self._write(rows if size == steps * envs else rows[at : at + size])
        for listener in self.listeners:
            listener(np.arange(max(first, self.start), self.stop))

    def read(self, rows: Rows, nstep: int = 1, gamma: float = 1.0) -> Batch:
        slots = last = rows % self.capacity
        batch = self._columns.map(lambda column: column.take(slots, axis=0))
        if nstep > 1:
            window, valid = np.tile(slots, (nstep, 1)), np.ones((nstep, len(rows)), bool)
            for k in range(1, nstep):
                successor = self._successor[last]
                valid[k] = successor > 0
                window[k] = last = np.where(valid[k], successor % self.capacity, last)
            totals = n_step_return(self._columns.reward[window], valid, gamma)
            batch.reward, batch.discount = (each.astype(np.float32) for each in totals)
            for name, column in self._columns.items():
                if name in ("terminated", "truncated") or name.startswith("next_"):
                    batch[name] = column[last]
        batch["obs"] = tree_map(lambda pool: pool.obs(slots), self._pools)
        batch["next_obs"] = tree_map(lambda pool: pool.next_obs(last), self._pools)
        batch["row"] = rows
        return batch

    def state_dict(self) -> dict[str, Any]:
        if self._pools is None:
            return {}
        held = min(self.stop, self.capacity)
        return {
            "capacity": self.capacity,
            "stop": self.stop,
            "example": self.read(np.array([self.start])),
            "columns": self._columns[:held],
            "pools": {path: pool.state_dict() for path, pool in leaves(self._pools)},
            "successor": self._successor[:held],
            "open_episodes": list(self._open_episodes.items()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        if state["capacity"] != self.capacity:
            raise UsageError(
                f"replay_buffer_size cannot change: the saved replay buffer has size {state['capacity']}, "
                f"not {self.capacity}"
            )
        example = state["example"][0]
        del example["row"]
        self._allocate(example)
        self.stop, held = state["stop"], len(state["successor"])
        tree_map(np.copyto, self._columns[:held], state["columns"])
        for path, pool in leaves(self._pools):
            pool.load_state_dict(state["pools"][path])
        self._successor[:held] = state["successor"]
        self._open_episodes = dict(state["open_episodes"])

    def _check(self, batch: Batch) -> None:
        if missing := [name for name in REQUIRED if name not in batch]:
            raise UsageError(f"A batch for replay needs the fields {', '.join(REQUIRED)}; this lacks {missing}")
        layout, leading = {}, np.shape(batch.stream)
        for path, leaf in leaves(batch):
            if not isinstance(leaf, np.ndarray) or len(leading) != 2 or leaf.shape[:2] != leading:
                raise UsageError(f"Replay takes NumPy arrays of [steps, envs, ...], but {path} is not one in {batch}")
            layout[path] = leaf.shape[2:]
        if self._layout and layout != self._layout:
            changed = sorted({path for path, _ in set(layout.items()) ^ set(self._layout.items())})
            raise UsageError(
                f"Every push must have the fields and shapes of the first, but these differ: {changed}. "
                "Random actions lack the fields that a policy's explore records, so with those, "
                "set policy.random_collect_size to 0"
            )

    def _allocate(self, example: Batch) -> None:
        check_replay_fits(self.capacity, example.obs, example.next_obs)
        self.row_bytes = sum(leaf.nbytes for _, leaf in leaves(example))
        self._layout = {path: leaf.shape for path, leaf in leaves(example)}
        self._pools = tree_map(lambda leaf: FramePool(self.capacity, leaf), example.obs)
        plain = Batch({name: value for name, value in example.items() if name not in ("obs", "next_obs")})
        plain.reward = np.float32(0)  # whole-number rewards in the first push must not round the later ones
        self._columns = plain.map(lambda leaf: np.zeros((self.capacity, *leaf.shape), leaf.dtype))

    def _write(self, batch: Batch) -> None:
        rows = np.arange(self.stop, self.stop + len(batch))
        slots = rows % self.capacity
        self.stop += len(rows)
        previous = self._link(rows, batch)
        matches = tree_map(
            lambda pool, *pair: pool.write(rows, previous, *pair), self._pools, batch.obs, batch.next_obs
        )
        follows = reduce(np.logical_and, [match for _, match in leaves(matches)])
        self._successor[slots] = 0
        self._successor[previous[follows] % self.capacity] = rows[follows]
        for name, column in self._columns.items():
            tree_map(lambda into, new: into.__setitem__(slots, new), column, batch[name])

    def _link(self, rows: Rows, batch: Batch) -> Rows:
        """For each row, the one before it in its episode, or -1 if none is held."""
        previous, start, ended = [], self.start, (batch.terminated | batch.truncated).tolist()
        for stream, row, done in zip(batch.stream.tolist(), rows.tolist(), ended, strict=True):
            before = self._open_episodes.pop(stream, -1)
            previous.append(before if before >= start else -1)
            if not done:
                self._open_episodes[stream] = row
        return np.array(previous)
