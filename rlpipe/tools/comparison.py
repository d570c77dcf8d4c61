"""Compare runs: group the seeds of each experiment, and average their curves."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.dump import flattened
from rlpipe.config.loading import load_config
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile

Floats = NDArray[np.float64]

SPEED = "env steps per second"
UNSET = "(not set)"

_MOST_POINTS = 250
_PER_RUN = ("seed", "exp_name")


class Curve(NamedTuple):
    steps: Floats
    values: Floats


@dataclass
class Record:
    """What a report shows of one run."""

    name: str
    seed: Any
    settings: dict[str, Any]
    """The config by dotted key, without the keys that differ between seeds of one experiment."""
    summary: dict[str, Any]
    curves: dict[str, Curve]


def read_groups(paths: Iterable[str | os.PathLike[str]]) -> list[list[Record]]:
    """Read the runs, and group those with equal settings."""
    runs = list(dict.fromkeys(map(Run.open, paths)))
    root = Path(os.path.commonpath([run.path.parent for run in runs]))
    groups: dict[str, list[Record]] = {}
    for run in runs:
        record = _read(run, str(run.path.relative_to(root)))
        groups.setdefault(repr(sorted(record.settings.items())), []).append(record)
    return list(groups.values())


def differing_keys(groups: Sequence[Sequence[Record]]) -> list[str]:
    settings = [group[0].settings for group in groups]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each.get(key, UNSET)) for each in settings}) > 1]


def mean_and_interval(curves: Sequence[Curve]) -> tuple[Curve, Floats]:
    """The mean of two or more curves, and the half-width of its 95% confidence interval (Student's t).

    It covers only the steps that all curves share, since the longest runs are a biased sample.
    """
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    values = np.array([np.interp(steps, *curve) for curve in curves])
    error = values.std(axis=0, ddof=1) / np.sqrt(len(curves))
    return Curve(steps, values.mean(axis=0)), _t_95(len(curves) - 1) * error


def _t_95(freedom: int) -> float:
    """The two-sided 95% critical value of Student's t with `freedom` degrees of freedom, by numerical integration.

    With t = sqrt(freedom) tan(angle), the angle has a density proportional to cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))


def _read(run: Run, name: str) -> Record:
    config = flattened(load_config(run.config_path)) if run.config_path.exists() else {}
    settings = {key: value for key, value in config.items() if key not in _PER_RUN}
    with suppress(DamagedFile):
        if collectors := (Origin.read(run).recipe or {}).get("collectors"):
            settings["--collectors"] = collectors
    rows = run.metrics
    summary = {"status": "running or killed", **(rows[-1] if rows else {})}
    if run.summary_path.exists():
        try:
            summary = run.summary
        except ValueError as error:
            raise DamagedFile(run.summary_path, error) from None
    return Record(name, config.get("seed"), settings, summary, _curves(rows))


def _curves(rows: list[dict[str, Any]]) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, value in row.items():
            # An evaluator node's row has the step of the weights that it scored, but the time of its arrival.
            late = name == "wall_seconds" and "eval_return" in row
            if isinstance(value, int | float) and name not in ("env_step", "train_iter") and not late:
                points.setdefault(name, {})[row["env_step"]] = value
    curves = {name: Curve(*np.array(sorted(each.items()), float).T) for name, each in points.items()}
    clock = curves.pop("wall_seconds", None)
    curves = {name: Curve(*map(_bin_means, curve)) for name, curve in curves.items()}
    if clock is not None:
        steps, seconds = (np.append(0, each[:: -(len(each) // 100 + 1)][::-1]) for each in clock)
        if (passed := np.diff(seconds) > 0).any():
            curves[SPEED] = Curve(steps[1:][passed], np.diff(steps)[passed] / np.diff(seconds)[passed])
    return curves


def _bin_means(values: Floats) -> Floats:
    return np.array([part.mean() for part in np.array_split(values, min(len(values), _MOST_POINTS))])
