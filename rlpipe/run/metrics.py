"""Metric rows, written to metrics.jsonl and TensorBoard."""

import json
import math
import os
from collections.abc import Mapping

from tensorboardX import SummaryWriter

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
    """`keep` drops all but that many bytes of the rows that are there, from TensorBoard too."""

    def __init__(self, run: Run, keep: int | None = None) -> None:
        self._file = run.metrics_path.open("ab", buffering=0)
        folder = run.path / "tensorboard"
        if keep is not None:
            self._file.truncate(min(keep, self._file.tell()))
        # A file's name has the second at which it was made, so a quick reopening would overwrite one anyway.
        for path in folder.glob(f"*{_SUFFIX}"):
            path.unlink()
        self._board = SummaryWriter(str(folder), flush_secs=10, filename_suffix=_SUFFIX)
        for row in run.metrics:
            self._plot(row)

    def write(self, env_step: int, train_iter: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        row = {"env_step": env_step, "train_iter": train_iter, **finite}
        line = json.dumps(row).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        self._plot(row)

    def sync(self) -> int:
        """Put the rows on disk, and return their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self._board.close()

    def _plot(self, row: Mapping[str, float | None]) -> None:
        for name, value in row.items():
            if value is not None and name not in ("env_step", "train_iter"):
                self._board.add_scalar(name, value, row["env_step"])
