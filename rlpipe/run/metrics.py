"""Metric rows, written to metrics.jsonl and TensorBoard."""

import json
import math
import os
import struct
import time
from collections.abc import Mapping
from contextlib import ExitStack
from io import FileIO
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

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
        """Return the means and start anew."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


class MetricsWriter:
    """`keep` drops all but that many bytes of the rows that are there, from TensorBoard too.

    It does without `SummaryWriter`, whose thread dies on a full disk and leaves the next call waiting for ever.
    """

    def __init__(self, run: Run, keep: int | None = None) -> None:
        (folder := run.path / "tensorboard").mkdir(exist_ok=True)
        for path in folder.glob(f"*{_SUFFIX}"):
            path.unlink()
        with ExitStack() as files:
            self._rows = files.enter_context(FileIO(run.metrics_path, "a"))
            self._events = files.enter_context(FileIO(folder / f"events.out.tfevents.{time.time():.0f}{_SUFFIX}", "w"))
            if keep is not None:
                self._rows.truncate(min(keep, self._rows.tell()))
            self._add_event(file_version="brain.Event:2")
            for row in run.metrics:
                self._plot(row)
            self.close = files.pop_all().close

    def write(self, env_step: int, train_iter: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        row = {"env_step": env_step, "train_iter": train_iter, **finite}
        _append(self._rows, json.dumps(row).encode() + b"\n")
        self._plot(row)

    def sync(self) -> int:
        """Put the rows on disk, and return their size."""
        os.fsync(self._rows.fileno())
        return os.fstat(self._rows.fileno()).st_size

    def _plot(self, row: Mapping[str, Any]) -> None:
        names = [name for name, value in row.items() if value is not None and name not in ("env_step", "train_iter")]
        scalars = [{"tag": name, "simple_value": row[name]} for name in names]
        self._add_event(step=int(row["env_step"]), summary={"value": scalars})

    def _add_event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        _append(self._events, b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


def _append(file: FileIO, data: bytes) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file.name)) from None
