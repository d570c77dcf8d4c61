"""Compare runs: group the seeds of each experiment, and average their curves."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.schema import Config
from rlpipe.config.stored import read_config
from rlpipe.policy.base import ALGORITHMS
from rlpipe.policy.settings import PolicySettings
from rlpipe.run.fingerprints import BUNDLED, Fingerprints
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.run.verdict import Verdict
from rlpipe.tools.report.statistics import t_95
from rlpipe.utils.clock import CLOCKS, Clock, clock_of
from rlpipe.utils.defaults import Problem, conditional_defaults
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import flattened
from rlpipe.utils.secrets import redacted, redacted_message
from rlpipe.utils.settings import Rule, Settings

Floats = NDArray[np.float64]

SPEEDS = {clock: f"{clock.unit}s per second" for clock in CLOCKS}
"""The name of the speed curve, by the run's clock."""
UNSET = "(not set)"
MODEL_SHAPES = {f"policy.{key}" for kind in ALGORITHMS.values() for key in kind.Settings.keys_with(Rule.FROM_ENV)}
"""The keys that are filled in from the env."""

_NOT_RECORDED = "(not recorded)"
_MOST_POINTS = 250
_MOST_BAND_POINTS = 1000
_PER_RUN = Config().keys_with(Rule.PER_RUN)
_NAME_FIRST = ("env.env_id", "policy.type")


class Curve(NamedTuple):
    steps: Floats
    values: Floats


@dataclass
class Record:
    """What a report shows of one run."""

    name: str
    seed: Any
    settings: dict[str, Any]
    """The config by dotted key, with fingerprints, and without the keys that differ between an experiment's seeds."""
    pipeline: list[str]
    """The fingerprints of its middleware, if the config does not give them all."""
    unrecorded: list[str]
    """The parts that the config cannot hold and that have no fingerprint, as in a run of an earlier release."""
    summary: dict[str, Any]
    curves: dict[str, Curve]
    by_time: dict[str, Curve]
    """The same curves, against wall-clock seconds."""
    last: dict[str, float]
    """The final value of each metric."""
    evaluated_at: int
    """The `train_iter` of its last evaluation."""
    clock: Clock
    """The x-axis of its curves."""
    baseline: str | None = None
    """The name of its baseline function."""

    @property
    def budget(self) -> Any:
        return self.settings.get(self.clock.key)

    @property
    def verdict(self) -> Verdict | None:
        return Verdict.from_summary(self.summary)

    @property
    def scores(self) -> dict[str, float]:
        """The mean returns in its verdict, by name."""
        return {each.name: each.mean_return for each in self.verdict.scores} if self.verdict else {}


Groups = Sequence[Sequence[Record]]


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """Each path if it is a run, or else the runs below it. A search's trials count only if their folder is named."""
    found, seen = [], set[str]()
    for path in paths:
        below = []
        for folder, inside, files in os.walk(path, followlinks=True):
            real = os.path.realpath(folder)
            if {"origin.json", "metrics.jsonl", "ckpt"} & {*files, *inside}:
                below.append(Path(folder))
                inside.clear()
            elif real in seen:  # a symbolic link has led back here
                inside.clear()
            elif "trials.json" in files and "trials" in inside:
                inside.remove("trials")
            seen.add(real)
        found += sorted(below, key=_natural_order) or [path]
    if not found:
        raise UsageError("A report needs at least one run")
    return found


def _natural_order(path: Path) -> list[Any]:
    """A sort key that compares the numbers in a path by value, so that `seed_2` comes before `seed_10`."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", str(path))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def read_groups(paths: Iterable[str | os.PathLike[str]]) -> list[list[Record]]:
    """Read the runs, and group those with equal settings."""
    runs = list(dict.fromkeys(map(Run.open, paths)))
    root = Path(os.path.commonpath([run.path.parent for run in runs]))
    records = [_read(run, str(run.path.relative_to(root))) for run in runs]
    for alike in _by_settings(records):
        pipelines = {tuple(record.pipeline) for record in alike if record.pipeline}
        for record in alike:
            if record.pipeline:
                record.settings["middleware"] = _pipeline_text(tuple(record.pipeline), pipelines)
    groups = _by_settings(records)
    _redact(records)
    return groups


def _redact(records: Sequence[Record]) -> None:
    """Take secrets and paths out. Values that differed only in those get a number, so that they still differ."""
    originals: dict[tuple[str, str], list[Any]] = {}
    for record in records:
        if "error" in record.summary:
            record.summary["error"] = redacted_message(str(record.summary["error"]), record.settings)
        for key, value in redacted(record.settings).items():
            if (original := record.settings[key]) != value:
                alike = originals.setdefault((key, repr(value)), [])
                if original not in alike:
                    alike.append(original)
                record.settings[key] = value if original == alike[0] else f"{value} #{alike.index(original) + 1}"


def _by_settings(records: Iterable[Record]) -> list[list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(repr(sorted(record.settings.items())), []).append(record)
    return list(groups.values())


def _pipeline_text(pipeline: tuple[str, ...], rivals: set[tuple[str, ...]]) -> str:
    """List a pipeline's middleware, less the bundled ones that all `rivals` have, unless only their places differ."""
    shared = {each for each in pipeline if each.startswith(BUNDLED) and all(each in rival for rival in rivals)}
    shortened = {rival: [each for each in rival if each not in shared] for rival in rivals}
    is_ambiguous = list(shortened.values()).count(shortened[pipeline]) > 1
    return " + ".join(pipeline if is_ambiguous else shortened[pipeline]) or "(bundled)"


def repeats_a_seed(runs: Sequence[Record]) -> bool:
    """Whether two runs have one seed. They are then not independent, which every interval assumes."""
    return len({repr(run.seed) for run in runs}) < len(runs)


def differing_keys(groups: Sequence[Sequence[Record]]) -> list[str]:
    settings = [group[0].settings for group in groups]
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({repr(each.get(key, UNSET)) for each in settings}) > 1]


def step_axis(groups: Groups) -> str:
    """The label of the axis that the runs' curves share."""
    clocks = {run.clock for group in groups for run in group}
    return " or ".join(f"{clock.unit}s" for clock in CLOCKS if clock in clocks)


def labels_of(groups: Groups) -> list[str]:
    """Label each group with all the settings that differ between groups, starting with the env and the algorithm."""
    keys = sorted(differing_keys(groups), key=lambda key: key not in _NAME_FIRST)
    if not keys:
        return [
            group[0].name if len(group) == 1 else os.path.commonpath([x.name for x in group]) or "all"
            for group in groups
        ]
    ends = [key.rpartition(".")[2] for key in keys]
    names = [end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=True)]
    firsts, labels = [group[0] for group in groups], []
    for run in firsts:
        shown = [(name, key) for name, key in zip(names, keys, strict=True) if not _is_implied(key, run, firsts)]
        parts = [f"{name} {setting_text(run, key)}" for name, key in shown if key in run.settings]
        labels.append(", ".join(parts) or f"no {', '.join(names)}")
    return labels


def _is_implied(key: str, run: Record, others: Sequence[Record]) -> bool:
    """Whether the run's algorithm or env, which its label names, says all about a key: it is a default or a shape."""
    kind = ALGORITHMS.get(str(run.settings.get("policy.type")))
    if kind is None or key == "policy.type" or key not in run.settings:
        return False
    if key in MODEL_SHAPES or key == "policy.model.normalize_obs":
        causes = ["policy.type", "env.env_id", "env.frame_stack"]
    elif run.settings[key] in _conditional_values(kind.Settings, key, run):
        causes = ["policy.type", "env.env_id", "policy.model.rnn", "policy.init_from", kind.Settings.clock.key]
    elif _defaults(kind.Settings).get(key, UNSET) == run.settings[key]:
        causes = ["policy.type"]
    else:
        return False
    peers = (each for each in others if all(each.settings.get(cause) == run.settings.get(cause) for cause in causes))
    return all(each.settings.get(key, UNSET) == run.settings[key] for each in peers)


def _conditional_values(schema: type[PolicySettings], key: str, run: Record) -> list[Any]:
    """The defaults that `key` has for some problems, at the run's budget."""
    budget = run.settings.get(schema.clock.key)
    problem = Problem(
        has_vectors=True, is_discrete=True, is_recurrent=True, is_cloned=True, is_game=True, budget=budget
    )
    return [each.value_for(problem) for name, each in conditional_defaults(schema) if f"policy.{name}" == key]


@cache
def _defaults(schema: type[Settings]) -> dict[str, Any]:
    return flattened(schema.model_construct(), "policy.")


def setting_text(run: Record, key: str) -> str:
    value = run.settings.get(key, UNSET)
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def mean_and_interval(curves: Sequence[Curve]) -> tuple[Curve, Floats]:
    """The mean of two or more curves, and the half-width of its 95% confidence interval (Student's t).

    It covers only the steps that all curves share, since the longest runs are a biased sample.
    """
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    steps = steps[(first <= steps) & (steps <= last)]
    if len(steps) > _MOST_BAND_POINTS:  # each seed has steps of its own, so their number grows with the seeds
        steps = np.linspace(first, last, _MOST_BAND_POINTS)
    values = np.array([np.interp(steps, *curve) for curve in curves])
    error = values.std(axis=0, ddof=1) / np.sqrt(len(curves))
    return Curve(steps, values.mean(axis=0)), t_95(len(curves) - 1) * error


def _read(run: Run, name: str) -> Record:
    config = flattened(read_config(run))
    settings = {key: value for key, value in config.items() if key not in _PER_RUN}
    recorded, unsaved = Fingerprints.read(run), []
    with suppress(DamagedFile):
        call = Origin.read(run).train
        unsaved = call.unsaved_arguments if call else ["script"]
        if call and call.collectors:
            settings["--collectors"] = call.collectors
    if recorded:
        settings |= {key: value for key, value in recorded.settings.items() if key not in _PER_RUN}
    unrecorded = [] if recorded else unsaved
    settings |= dict.fromkeys(unrecorded, _NOT_RECORDED)
    rows = run.metrics
    summary = {"status": "running or killed", **(rows[-1] if rows else {})}
    if run.summary_path.exists():
        try:
            summary = run.summary
        except ValueError as error:
            raise DamagedFile(run.summary_path, error) from None
    clock = clock_of(rows)
    curves = _curves(rows, clock)
    ordered = sorted(rows, key=lambda row: row[clock.counter])
    timed = [row for row in ordered if row.get("wall_seconds") is not None and "eval_return" not in row] or ordered
    steps = [0, *(row[clock.counter] for row in timed)]
    seconds = [0, *(row.get("wall_seconds") or 0 for row in timed)]
    by_time = {name: Curve(np.interp(curve.steps, steps, seconds), curve.values) for name, curve in curves.items()}
    evaluated_at = max((row["train_iter"] for row in rows if "eval_return" in row), default=0)
    last = {name: value for row in ordered for name, value in row.items() if value is not None}
    pipeline = recorded.pipeline if recorded else []
    return Record(
        name,
        config.get("seed"),
        settings,
        pipeline,
        unrecorded,
        summary,
        curves,
        by_time,
        last,
        evaluated_at,
        clock,
        config.get("baseline"),
    )


def _curves(rows: list[dict[str, Any]], clock: Clock) -> dict[str, Curve]:
    points: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, value in row.items():
            # An evaluator node's row has the step of the weights that it scored, but the time of its arrival.
            late = name == "wall_seconds" and "eval_return" in row
            if isinstance(value, int | float) and name not in ("env_step", "train_iter") and not late:
                points.setdefault(name, {})[row[clock.counter]] = value
    curves = {name: Curve(*np.array(sorted(each.items()), float).T) for name, each in points.items()}
    times = curves.pop("wall_seconds", None)
    curves = {name: Curve(*map(_bin_means, curve)) for name, curve in curves.items()}
    if times is not None and len((speed := _speed(times)).steps):
        curves[SPEEDS[clock]] = speed
    return curves


def _speed(times: Curve) -> Curve:
    """Steps per second between up to 100 points of a curve of wall-clock seconds, which include its last."""
    stride = len(times.steps) // 100 + 1
    steps, seconds = (np.append(0, each[::-stride][::-1]) for each in times)
    passed = np.diff(seconds) > 0
    return Curve(steps[1:][passed], np.diff(steps)[passed] / np.diff(seconds)[passed])


def _bin_means(values: Floats) -> Floats:
    return np.array([part.mean() for part in np.array_split(values, min(len(values), _MOST_POINTS))])
