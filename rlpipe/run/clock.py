"""A run's clock: the counter that its budget and its curves go by. It is env steps, or updates for an offline run."""

from collections.abc import Iterable, Mapping
from typing import Any

UNITS = {"env_step": "env steps", "train_iter": "updates"}


def clock_of(rows: Iterable[Mapping[str, Any]]) -> str:
    """The clock of the run that wrote these metric rows or this summary: `env_step`, or offline `train_iter`."""
    moved = {name for row in rows for name in UNITS if row.get(name)}
    return "train_iter" if moved == {"train_iter"} else "env_step"
