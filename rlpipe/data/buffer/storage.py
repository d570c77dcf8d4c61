"""The ring storage behind a replay buffer and all its views."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress, count, pairwise, repeat
from operator import not_
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, as_rows, holds_tensors, leaves, to_arrays, tree_map
from rlpipe.data.buffer.frames import FramePool
from rlpipe.data.columns import Rows, like, put, take, zeros
from rlpipe.data.memory import check_replay_fits
from rlpipe.functional.returns import n_step_return
from rlpipe.utils.arrays import Deferred
from rlpipe.utils.errors import UsageError

REQUIRED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "stream")
_REQUIRED_SET = frozenset(REQUIRED)
_DATASET_COLUMNS = {
    "obs": "observations",
    "next_obs": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
    "stream": "episodes",
}


class DatasetChanged(UsageError):
    """A snapshot was taken with other recorded data than the run has now."""


class Storage:
    """Transitions in arrays, allocated at the first push.

    Rows are numbered in the order of their arrival, and row `r` lives in slot `r % capacity`.
    Each row links to the next step of its episode, whichever push brings that.
    From the first push of tensors on, the rows live on their device. The links stay on the host.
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
        self.left_out: tuple[str, ...] = ()
        """The fields of a push that are not stored."""
        self._columns = Batch()
        self._pools: Any = None  # a FramePool, or a Batch of them for nested observations
        self._has_stacks = False
        self._layout: dict[str, tuple[int, ...]] = {}
        self._successor = np.zeros(capacity, np.int64)  # 0 for none: row 0 follows no row
        self._steps_back = np.zeros(capacity, np.int64)  # from a row's number to its predecessor's, or 0
        self._open_episodes: dict[int, int] = {}  # stream -> its newest row
        self._dataset: dict[str, Any] | None = None

    def __str__(self) -> str:
        return "the replay buffer"

    @property
    def start(self) -> int:
        """The number of the oldest row held."""
        return max(0, self.stop - self.capacity)

    def push(self, batch: Batch) -> None:
        if self.left_out:
            batch = Batch({name: value for name, value in batch.items() if name not in self.left_out})
        fields, valid = self._checked_rows(batch)
        steps, envs = batch["reward"].shape
        if not steps * envs:
            return
        if self._pools is None:
            self._allocate(Batch({name: value for name, value in batch.items() if name != "valid"})[0, 0])
        sizes = [envs] * steps  # the rows of each step
        if valid is not None:
            sizes, chosen = valid.reshape(steps, envs).sum(1).tolist(), np.flatnonzero(valid)
            fields = {path: take(values, chosen) for path, values in fields.items()}
        streams, ended = to_arrays(fields["stream"]), to_arrays(fields["terminated"] | fields["truncated"])
        if holds_tensors(fields["reward"]) or holds_tensors(self._columns["reward"]):
            fields = dict(self._to_common_device(Batch(fields)).items())
        if valid is None and steps > envs == 1:
            previous = self._link_end_to_end(streams, ended)
        else:
            previous = self._link(streams.tolist(), ended.tolist(), sizes)

        first, done = self.stop, 0
        for size in sizes if self._has_stacks else [len(previous)]:  # a stack refers to the frames of the step before
            end = done + size
            while done < end:
                stop = min(end, done + self.capacity - self.stop % self.capacity)  # a write ends where the ring wraps
                is_whole = stop - done == len(previous)
                part = fields if is_whole else {path: values[done:stop] for path, values in fields.items()}
                self._write(part, previous[done:stop])
                done = stop
        if done:
            for listener in self.listeners:
                listener(np.arange(max(first, self.start), self.stop))

    def read(self, rows: Rows, nstep: int = 1, gamma: float = 1.0) -> Batch:
        slots = last = rows % self.capacity
        reward = self._columns["reward"]
        places = like(reward, slots)
        batch = self._columns.map(lambda column: take(column, places))
        if nstep > 1:
            window, valid = np.tile(slots, (nstep, 1)), np.ones((nstep, len(rows)), bool)
            for k in range(1, nstep):
                successor = self._successor[last]
                valid[k] = successor > 0
                window[k] = last = np.where(valid[k], successor % self.capacity, last)
            totals = n_step_return(take(reward, window), like(reward, valid), gamma)
            batch.reward, batch.discount = (x if holds_tensors(x) else x.astype(np.float32) for x in totals)
            for name, column in self._columns.items():
                if name in ("terminated", "truncated") or name.startswith("next_"):
                    batch[name] = tree_map(partial(take, rows=last), column)
        batch["obs"] = tree_map(lambda pool: pool.obs(slots), self._pools)
        batch["next_obs"] = tree_map(lambda pool: pool.next_obs(last), self._pools)
        batch["row"] = rows
        return batch

    def later(self, rows: Rows) -> Rows:
        """The next row of each row's episode, or the row itself if there is none."""
        return np.maximum(self._successor[rows % self.capacity], rows)

    def earlier(self, rows: Rows) -> Rows:
        """The row before each in its episode, or the row itself if none is held."""
        before = rows - self._steps_back[rows % self.capacity]
        return np.where(before >= self.start, before, rows)

    def columns(self, rows: Rows, *names: str) -> Batch:
        """Those of the named fields that are stored, other than observations."""
        return self._columns.select(*names).map(partial(take, rows=rows % self.capacity))

    def observations(self, rows: Rows, ahead: Any) -> Any:
        """Each row's `obs`, or its `next_obs` where `ahead` is true."""
        return tree_map(lambda pool: pool.either(rows % self.capacity, ahead), self._pools)

    def next_obs_part(self, key: str, rows: Rows) -> Any:
        """One array of these rows' Dict `next_obs`."""
        return self._pools[key].next_obs(rows % self.capacity)

    def streams_and_ends(self, rows: Rows) -> tuple[Any, Any]:
        """Each row's stream, and whether it was terminated or truncated, on the host."""
        links = self.columns(rows, "stream", "terminated", "truncated")
        return to_arrays(links.stream), to_arrays(links.terminated | links.truncated)

    def follows(self, earlier: int, row: int) -> bool:
        """Whether `earlier` is held, and `row` is the next step of its episode."""
        return earlier >= self.start and bool(self._successor[earlier % self.capacity] == row)

    def mark_as_dataset(self, name: str, checksums: Mapping[str, int]) -> None:
        """Mark the rows so far as a dataset's. Snapshots leave them out, since a resume reads the dataset again."""
        self._dataset = {"name": name, "rows": self.stop, "checksums": dict(checksums)}

    def state_dict(self) -> dict[str, Any]:
        if self._dataset:
            return self._state_since_dataset(self._dataset["rows"])
        if not self.stop:
            return {}
        held = min(self.stop, self.capacity)
        return {
            "capacity": self.capacity,
            "stop": self.stop,
            "example": to_arrays(self.read(np.array([self.start]))),
            "columns": self._columns[:held].map(_for_snapshot),
            "pools": {path: pool.state_dict() for path, pool in leaves(self._pools)},
            "successor": self._successor[:held],
            "open_episodes": list(self._open_episodes.items()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _check_same_dataset(state.get("dataset"), self._dataset)
        if not state:
            return
        if state["capacity"] != self.capacity:
            raise UsageError(
                f"replay_buffer_size cannot change: the saved replay buffer has size {state['capacity']}, "
                f"not {self.capacity}"
            )
        if self._dataset:
            self._load_since_dataset(state)
            return
        example = state["example"][0]
        del example["row"]
        self._allocate(example)
        self.stop, held = state["stop"], len(state["successor"])
        tree_map(np.copyto, self._columns[:held], state["columns"])
        for path, pool in leaves(self._pools):
            pool.load_state_dict(state["pools"][path])
        self._successor[:held] = state["successor"]
        self._open_episodes = dict(state["open_episodes"])
        self._link_backwards()

    def _state_since_dataset(self, first: int) -> dict[str, Any]:
        slots = np.arange(max(first, self.start), self.stop) % self.capacity
        return {
            "dataset": self._dataset,
            "capacity": self.capacity,
            "stop": self.stop,
            "slots": slots,
            "columns": to_arrays(self._columns.map(partial(take, rows=slots))),
            "pools": {path: pool.state_since(first, slots) for path, pool in leaves(self._pools)},
            "successor": self._successor[slots],
            "open_episodes": list(self._open_episodes.items()),
        }

    def _load_since_dataset(self, state: dict[str, Any]) -> None:
        self.stop, slots = state["stop"], state["slots"]
        tree_map(lambda column, saved: put(column, slots, saved), self._columns, state["columns"])
        for path, pool in leaves(self._pools):
            pool.load_since(slots, state["pools"][path])
        self._successor[slots] = state["successor"]
        self._open_episodes = dict(state["open_episodes"])
        self._link_backwards()

    def _link_backwards(self) -> None:
        rows = np.arange(self.start, self.stop)
        following = self.later(rows)
        self._steps_back[:] = 0
        self._steps_back[following[following > rows] % self.capacity] = (following - rows)[following > rows]

    def _checked_rows(self, batch: Batch) -> tuple[dict[str, Any], Any]:
        """Check a push. Return its arrays by dotted path, as `[steps * envs, ...]`, and apart from them any `valid`."""
        if not batch.keys() >= _REQUIRED_SET:
            missing = [name for name in REQUIRED if name not in batch]
            raise UsageError(f"A batch for replay needs the fields {', '.join(REQUIRED)}; this lacks {missing}")
        fields, layout, leading = {}, {}, getattr(batch["stream"], "shape", ())
        for path, leaf in leaves(batch):
            is_array = isinstance(leaf, np.ndarray) or holds_tensors(leaf)
            if not is_array or len(leading) != 2 or leaf.shape[:2] != leading:
                raise UsageError(f"Replay takes arrays or tensors of [steps, envs, ...], unlike {path} in {batch}")
            layout[path], fields[path] = leaf.shape[2:], as_rows(leaf)
        valid = None
        if "valid" in fields:
            valid = to_arrays(fields.pop("valid"))
            del layout["valid"]
        if self._layout and layout != self._layout:
            changed = sorted({path for path, _ in set(layout.items()) ^ set(self._layout.items())})
            cause = " A dataset has only the fields that every policy records." if self._dataset else ""
            raise UsageError(
                f"Every push must have the fields and shapes of the first, but these differ: {changed}.{cause}"
            )
        return fields, valid

    def _allocate(self, example: Batch) -> None:
        if not holds_tensors(example.reward) or example.reward.is_cpu:  # a device refuses at once what it cannot hold
            check_replay_fits(self.capacity, to_arrays(example.obs), to_arrays(example.next_obs))
        if holds_tensors(example.reward):
            example.reward = example.reward.float()
        self.row_bytes = sum(leaf.nbytes for _, leaf in leaves(example))
        self._layout = {path: leaf.shape for path, leaf in leaves(example)}
        self._pools = tree_map(lambda obs, _: FramePool(self.capacity, obs), example.obs, example.next_obs)
        self._has_stacks = any(pool.stacked for _, pool in leaves(self._pools))
        plain = Batch({name: value for name, value in example.items() if name not in ("obs", "next_obs")})
        if not holds_tensors(plain.reward):
            plain.reward = np.float32(0)  # whole-number rewards in the first push must not round the later ones
        self._columns = plain.map(partial(zeros, self.capacity))

    def _to_common_device(self, batch: Batch) -> Batch:
        """Return `batch` on the storage's device. Stored arrays, as after a resume, first move to the batch's."""
        if not holds_tensors(self._columns.reward):
            self._columns = self._columns.map(partial(like, batch.reward))
        for _, pool in leaves(self._pools):
            pool.move_like(self._columns.reward)
        return batch.map(partial(like, self._columns.reward))

    def _write(self, fields: dict[str, Any], previous: Rows) -> None:
        """Write the next rows, whose slots must be side by side."""
        first, self.stop = self.stop, self.stop + len(previous)
        rows, slot = np.arange(first, self.stop), first % self.capacity
        slots, previous_slots = slice(slot, slot + len(rows)), previous % self.capacity
        follows = is_held = previous >= self.start
        for path, pool in leaves(self._pools, "obs"):
            matches = pool.write(rows, slots, previous_slots, is_held, fields[path], fields["next_" + path])
            follows = matches if follows is is_held else follows & matches
        self._successor[slots] = 0
        self._successor[previous_slots[follows]] = rows[follows]
        self._steps_back[slots] = (rows - previous) * follows
        for path, column in leaves(self._columns):
            column[slots] = fields[path]

    def _link(self, streams: list[int], ended: list[bool], sizes: list[int]) -> Rows:
        """For each row, the one before it in its episode, or -1. `sizes` has the number of rows in each step."""
        previous: list[int] = []
        episodes = self._open_episodes
        for size in sizes:  # with itertools, since a step may have thousands of rows
            first = len(previous)
            ids, goes_on = streams[first : first + size], map(not_, ended[first : first + size])
            previous += map(episodes.pop, ids, repeat(-1))
            episodes.update(compress(zip(ids, count(self.stop + first)), goes_on))
        return np.array(previous, np.int64)

    def _link_end_to_end(self, streams: Any, ended: Any) -> Rows:
        """Link a `[steps, 1]` push of episodes laid end to end, with a Python loop over episodes only."""
        previous = self.stop - 1 + np.arange(len(streams))
        breaks = 1 + np.flatnonzero(ended[:-1] | (streams[1:] != streams[:-1]))
        for first, stop in pairwise([0, *breaks.tolist(), len(streams)]):
            stream = int(streams[first])
            previous[first] = self._open_episodes.pop(stream, -1)
            if not ended[stop - 1]:
                self._open_episodes[stream] = self.stop + stop - 1
        return previous


def _for_snapshot(column: Any) -> Any:
    """A column as an array. From a device, the snapshot fetches it in parts."""
    return Deferred(column.shape, lambda rows: to_arrays(column[rows])) if holds_tensors(column) else column


def _check_same_dataset(before: dict[str, Any] | None, now: dict[str, Any] | None) -> None:
    if before is None or now is None:
        if before or now:
            had = f"the dataset {before['name']}" if before else "no dataset"
            raise DatasetChanged(f"policy.dataset cannot be added or removed: the run began with {had}")
        return
    changed = [name for name, checksum in before["checksums"].items() if now["checksums"].get(name) != checksum]
    if not changed:
        return
    what = f"The dataset {now['name']}"
    if before["rows"] != now["rows"]:
        how = f"it had {before['rows']} transitions and now has {now['rows']}"
    else:
        fields = dict.fromkeys(path.partition(".")[0] for path in changed)
        how = f"its {', '.join(_DATASET_COLUMNS.get(name, name) for name in fields)} differ"
        if not {"reward", "terminated", "truncated"} & set(changed):
            what += ", or the env whose spaces it is read in,"
    raise DatasetChanged(
        f"{what} has changed since the run began: {how}. "
        "Restore it, or start a new run from this one's weights with --init-from"
    )
