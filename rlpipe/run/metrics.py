"""Metric rows, written to metrics.jsonl and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event

from rlpipe.run.events import as_record, read_events
from rlpipe.run.folder import Run

_SUFFIX = ".rlpipe"  # marks our event files among any that the user writes


class Means:
    """Running means by name."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}

    def add(self, name: str, total: float, count: float = 1) -> None:
        entry = self.totals.setdefault(name, [0.0, 0.0])
        entry[0] += total
        entry[1] += count

    def take(self) -> dict[str, float]:
        """Return the means, and reset them."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


class MetricsWriter:
    """Writes metrics.jsonl and TensorBoard events. `keep` first truncates both to the rows in that many bytes.

    It does without `SummaryWriter`, whose thread dies on a full disk and leaves the next call waiting for ever.
    """

    def __init__(self, run: Run, keep: int | None = None, clock: str = "env_step") -> None:
        self._clock = clock
        folder = run.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier = list(folder.glob(f"*{_SUFFIX}"))
        last_write = run.metrics_path.stat().st_mtime if run.metrics_path.exists() else time.time()
        if keep is not None:
            _cut(run.metrics_path, keep)
        events = _restore_events(run.metrics, earlier, last_write, clock)
        first = Event(wall_time=events[0].wall_time if events else time.time(), file_version="brain.Event:2")
        path = folder / f"events.out.tfevents.{time.time():.0f}{_SUFFIX}"
        with ExitStack() as files:
            self._rows = files.enter_context(FileIO(run.metrics_path, "a"))
            self._events = files.enter_context(FileIO(path, "w"))
            _append(self._events, b"".join(map(as_record, [first, *events])))
            for old in set(earlier) - {path}:  # last, because they alone have the wall times
                old.unlink()
            self.close = files.pop_all().close

    def write(self, env_step: int, train_iter: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        row = {"env_step": env_step, "train_iter": train_iter, **finite}
        _append(self._rows, json.dumps(row).encode() + b"\n")
        _append(self._events, as_record(_as_event(row, time.time(), self._clock)))

    def sync(self) -> int:
        """Flush `metrics.jsonl` to disk, and return its size in bytes."""
        os.fsync(self._rows.fileno())
        return os.fstat(self._rows.fileno()).st_size


def _cut(path: Path, size: int) -> None:
    """Keep the lines that begin within the first `size` bytes. After an edit, that may not be the end of a line."""
    with path.open("a+b") as file:
        size = min(size, file.tell())
        if size:
            file.seek(size - 1)
            if not file.readline().endswith(b"\n"):
                file.write(b"\n")
            size = file.tell()
        file.truncate(size)


def _as_event(row: Mapping[str, Any], wall_time: float, clock: str) -> Event:
    names = [name for name, value in row.items() if value is not None and name not in ("env_step", "train_iter")]
    scalars = [{"tag": name, "simple_value": row[name]} for name in names]
    return Event(wall_time=wall_time, step=int(row[clock]), summary={"value": scalars})


def _restore_events(rows: list[dict[str, Any]], earlier: list[Path], last_write: float, clock: str) -> list[Event]:
    """Rebuild each row's TensorBoard event. Its wall time comes from an `earlier` file, or else from `last_write`."""
    times = {_content(event): event.wall_time for path in earlier for event in read_events(path)}
    seconds = [row.get("wall_seconds") or 0 for row in rows]
    events = [_as_event(row, last_write - seconds[-1] + each, clock) for row, each in zip(rows, seconds, strict=True)]
    for event in events:
        event.wall_time = times.get(_content(event), event.wall_time)
    return events


def _content(event: Event) -> tuple[int, bytes]:
    return event.step, event.summary.SerializeToString()


def _append(file: FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file.name)) from None
