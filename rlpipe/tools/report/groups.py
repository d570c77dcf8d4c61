"""Compare runs: group the seeds of each experiment, and average their curves."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.schema import Config
from rlpipe.config.stored import read_config
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.clock import ENV_STEPS, UPDATES, clock_of
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import flattened
from rlpipe.utils.settings import Rule

Floats = NDArray[np.float64]

UNITS = {clock.counter: f"{clock.unit}s" for clock in (ENV_STEPS, UPDATES)}
SPEEDS = [f"{unit} per second" for unit in UNITS.values()]
UNSET = "(not set)"

_MOST_POINTS = 250
_PER_RUN = Config().keys_with(Rule.PER_RUN)
_NAME_FIRST = ("env.env_id", "policy.type")
_MOST_NAMED = 4  # settings in a label, unless it takes more to tell the groups apart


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
    by_time: dict[str, Curve]
    """The same against seconds."""
    last: dict[str, float]
    """The final value of each metric."""
    evaluated_at: int
    """The `train_iter` of its last evaluation."""
    clock: str = "env_step"
    """The counter that its curves go by."""

    @property
    def budget(self) -> Any:
        return self.settings.get("policy.max_updates") or self.settings.get("max_env_step")


Groups = Sequence[Sequence[Record]]


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each path if it is a run, or else the runs below it. A search's trials count only if their folder is named."""
    found, seen = [], set[str]()
    for path in paths:
        below = []
        for folder, inside, files in os.walk(path, followlinks=True):
            is_run, real = bool({"origin.json", "metrics.jsonl", "ckpt"} & {*files, *inside}), os.path.realpath(folder)
            below += [Path(folder)] * is_run
            inside[:] = (
                [] if is_run or real in seen else [x for x in inside if x != "trials" or "trials.json" not in files]
            )
            seen.add(real)
        found += sorted(below, key=_natural_order) or [path]
    if not found:
        raise UsageError("A report needs at least one run")
    return found


def _natural_order(path: Path) -> list[Any]:
    return [
        float(part) if index % 2 else part
        for index, part in enumerate(re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", str(path)))
    ]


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


def step_axis(groups: Groups) -> str:
    """The label of the axis that the runs' curves share."""
    clocks = {run.clock for group in groups for run in group}
    return " or ".join(unit for clock, unit in UNITS.items() if clock in clocks)


def labels_of(groups: Groups) -> list[str]:
    """Name each group by the settings that differ, or where those are many, by enough of them."""
    keys = differing_keys(groups)
    if not keys:
        return [
            group[0].name if len(group) == 1 else os.path.commonpath([x.name for x in group]) or "all"
            for group in groups
        ]

    def kinds(chosen: list[str]) -> int:
        return len({repr([group[0].settings.get(key, UNSET) for key in chosen]) for group in groups})

    if len(keys) > _MOST_NAMED:
        chosen = [key for key in _NAME_FIRST if key in keys]
        while kinds(chosen) < kinds(keys):
            chosen.append(max(keys, key=lambda key: (kinds([*chosen, key]), all(key in x[0].settings for x in groups))))
        keys = chosen
    ends = [key.rpartition(".")[2] for key in keys]
    names = [end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)]
    return [
        ", ".join(f"{name} {setting_text(x[0], key)}" for name, key in zip(names, keys, strict=True)) for x in groups
    ]


def setting_text(run: Record, key: str) -> str:
    value = run.settings.get(key, UNSET)
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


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
    config = flattened(read_config(run))
    settings = {key: value for key, value in config.items() if key not in _PER_RUN}
    with suppress(DamagedFile):
        if (call := Origin.read(run).train) and call.collectors:
            settings["--collectors"] = call.collectors
    rows = run.metrics
    summary = {"status": "running or killed", **(rows[-1] if rows else {})}
    if run.summary_path.exists():
        try:
            summary = run.summary
        except ValueError as error:
            raise DamagedFile(run.summary_path, error) from None
    clock = clock_of(rows).counter
    curves, ordered = _curves(rows, clock), sorted(rows, key=lambda row: row[clock])
    timed = [row for row in ordered if row.get("wall_seconds") is not None and "eval_return" not in row] or ordered
    times = [0, *(row[clock] for row in timed)], [0, *(row.get("wall_seconds") or 0 for row in timed)]
    by_time = {name: Curve(np.interp(curve.steps, *times), curve.values) for name, curve in curves.items()}
    evaluated_at = max((row["train_iter"] for row in rows if "eval_return" in row), default=0)
    last = {name: value for row in ordered for name, value in row.items() if value is not None}
    return Record(name, config.get("seed"), settings, summary, curves, by_time, last, evaluated_at, clock)


def _curves(rows: list[dict[str, Any]], clock: str) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, value in row.items():
            # An evaluator node's row has the step of the weights that it scored, but the time of its arrival.
            late = name == "wall_seconds" and "eval_return" in row
            if isinstance(value, int | float) and name not in ("env_step", "train_iter") and not late:
                points.setdefault(name, {})[row[clock]] = value
    curves = {name: Curve(*np.array(sorted(each.items()), float).T) for name, each in points.items()}
    times = curves.pop("wall_seconds", None)
    curves = {name: Curve(*map(_bin_means, curve)) for name, curve in curves.items()}
    if times is not None:
        steps, seconds = (np.append(0, each[:: -(len(each) // 100 + 1)][::-1]) for each in times)
        if (passed := np.diff(seconds) > 0).any():
            curves[f"{UNITS[clock]} per second"] = Curve(
                steps[1:][passed], np.diff(steps)[passed] / np.diff(seconds)[passed]
            )
    return curves


def _bin_means(values: Floats) -> Floats:
    return np.array([part.mean() for part in np.array_split(values, min(len(values), _MOST_POINTS))])
