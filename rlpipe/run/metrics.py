"""Metric rows, written to metrics.jsonl and TensorBoard."""

import json
import math
from collections.abc import Mapping

from tensorboardX import SummaryWriter

from rlpipe.run.folder import Run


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
    def __init__(self, run: Run) -> None:
        self._file = run.metrics_path.open("a", encoding="utf-8")
        self._board = SummaryWriter(str(run.path / "tensorboard"), flush_secs=10)

    def write(self, env_step: int, train_iter: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        self._file.write(json.dumps({"env_step": env_step, "train_iter": train_iter, **finite}) + "\n")
        self._file.flush()
        for name, value in values.items():
            self._board.add_scalar(name, value, env_step)

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self._board.close()
