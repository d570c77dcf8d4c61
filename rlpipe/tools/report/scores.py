"""Each group's final scores, with their statistics and flags for unreliable comparisons."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rlpipe.config.schema import Config
from rlpipe.run.fingerprints import ENVS, MODEL
from rlpipe.tools.report import statistics
from rlpipe.tools.report.groups import MODEL_SHAPES, Groups, Record, labels_of, repeats_a_seed
from rlpipe.utils.clock import CLOCKS
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Rule, is_under

_MOST_PAIRED = 6  # groups of one task; of more, only the best is compared with the others
_TASK_KEYS = [*Config().keys_with(Rule.TASK), ENVS]
_VARY_WITH_TASK = {"env", "policy.dataset", *MODEL_SHAPES, *(clock.key for clock in CLOCKS)}


@dataclass
class Row:
    """A group of runs, or one method's groups on several tasks."""

    label: str
    tasks: statistics.Scores
    flags: list[str] = field(default_factory=list)
    is_independent: bool = True
    """Whether each run has a seed of its own. If not, there is no interval."""

    @property
    def runs(self) -> int:
        return sum(map(len, self.tasks))

    @cached_property
    def figures(self) -> list[float | None]:
        """The mean, the interquartile mean (IQM), and the bounds of the IQM's 95% confidence interval."""
        if not self.runs:
            return [None] * 4
        ends = (statistics.interval(self.tasks) if self.is_independent else None) or (None, None)
        return [float(statistics.mean(self.tasks)), float(statistics.interquartile_mean(self.tasks)), *ends]


class Improvement(NamedTuple):
    better: str
    worse: str
    probability: float
    low: float
    high: float


@dataclass
class Comparison:
    metric: str
    groups: Groups
    rows: list[Row]
    """One for each group."""
    overall: list[Row]
    """One for each method that was run on all of several tasks, with each task's scores scaled from 0 to 1."""
    improvements: list[Improvement]


def compare(groups: Groups, metric: str = "eval_return") -> Comparison:
    known = dict.fromkeys(name for group in groups for run in group for name in run.last)
    if metric != "eval_return" and metric not in known:
        raise UsageError(f"No run has the metric {metric}; they have {', '.join(known)}")
    rows = [_row(label, group, metric) for label, group in zip(labels_of(groups), groups, strict=True)]
    by_task: dict[str, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        if rows[index].runs:
            by_task[task_of(group[0])].append(index)
    for indices in by_task.values():
        if len({groups[index][0].budget for index in indices}) > 1:
            for index in indices:
                run = groups[index][0]
                rows[index].flags.append(f"its budget of {run.budget} {run.clock.unit}s differs from another group's")
    overall = _overall(groups, rows, list(by_task.values()))
    rivals = [*([rows[index] for index in indices] for indices in by_task.values()), overall]
    return Comparison(metric, groups, rows, overall, [each for some in rivals for each in _improvements(some)])


def _row(label: str, group: Sequence[Record], metric: str) -> Row:
    ended = [run for run in group if run.summary.get("status") in ("finished", "solved")]
    scored = [run for run in ended if metric in run.last]
    lengths = {run.summary.get(run.clock.counter) for run in scored}
    unrecorded = " or ".join(group[0].unrecorded)
    findings = {
        f"{len(group) - len(ended)} unfinished left out": len(ended) < len(group),
        f"{len(ended) - len(scored)} without {metric} left out": len(scored) < len(ended),
        "too few seeds for an interval": 0 < len(scored) < statistics.FEWEST_RUNS,
        "a seed is repeated": repeats_a_seed(scored),
        f"its runs may differ in their {unrecorded}": len(group) > 1 and bool(unrecorded),
        "unequal lengths": len(lengths) > 1,
        "ended by env.stop_value": any(run.summary["status"] == "solved" for run in scored),
        "the final weights were not evaluated": metric.startswith("eval_") and any(map(_is_stale, scored)),
    }
    flags = [flag for flag, applies in findings.items() if applies]
    return Row(label, [np.array([run.last[metric] for run in scored], float)], flags, not repeats_a_seed(scored))


def _is_stale(run: Record) -> bool:
    """Whether the final weights were never evaluated."""
    return bool(run.summary["status"] == "finished" and run.evaluated_at < run.summary.get("train_iter", 0))


def _overall(groups: Groups, rows: list[Row], tasks: list[list[int]]) -> list[Row]:
    """Aggregate each method over tasks, with each task's scores min-max normalised over this report's runs."""
    methods: dict[str, dict[int, int]] = defaultdict(dict)
    for task, indices in enumerate(tasks):
        for index in indices:
            if methods[_method(groups[index][0])].setdefault(task, index) != index:
                return []  # two groups have the same method and task, as when only their budgets differ
    whole = [list(each.values()) for each in methods.values() if len(each) == len(tasks)]
    if len(tasks) < 2 or len(whole) < 2:
        return []
    pooled = [np.concatenate([rows[index].tasks[0] for index in indices]) for indices in tasks]
    overall = []
    for label, indices in zip(labels_of([groups[each[0]] for each in whole]), whole, strict=True):
        scaled = [
            (rows[index].tasks[0] - scores.min()) / (np.ptp(scores) or 1)
            for index, scores in zip(indices, pooled, strict=True)
        ]
        flags = ["a group of it is flagged"] if any(rows[index].flags for index in indices) else []
        is_independent = all(rows[index].is_independent for index in indices)
        overall.append(Row(f"{label}, over {len(tasks)} tasks", scaled, flags, is_independent))
    return overall


def _improvements(rows: list[Row]) -> list[Improvement]:
    ranked = [row for row in rows if row.is_independent and min(map(len, row.tasks)) > 1]
    ranked.sort(key=lambda row: -float(statistics.interquartile_mean(row.tasks)))
    pairs = combinations(ranked, 2) if len(ranked) <= _MOST_PAIRED else [(ranked[0], row) for row in ranked[1:]]
    chance, interval = statistics.probability_of_improvement, statistics.improvement_interval
    return [Improvement(a.label, b.label, chance(a.tasks, b.tasks), *interval(a.tasks, b.tasks)) for a, b in pairs]


def task_of(run: Record) -> str:
    """Text that is equal for runs whose returns can be compared."""
    return repr([(key, value) for key, value in _sorted_settings(run) if is_under(key, _TASK_KEYS)])


def _method(run: Record) -> str:
    """Text that is equal for runs of one algorithm with the same hyperparameters, on any task."""
    settings = {key: value for key, value in _sorted_settings(run) if not is_under(key, _VARY_WITH_TASK)}
    if MODEL in settings:  # its digest covers its shapes, which come from the env
        settings[MODEL] = re.sub(r"#\w+", "", str(settings[MODEL]))
    return repr(settings)


def _sorted_settings(run: Record) -> list[tuple[str, object]]:
    return sorted((key, value) for key, value in run.settings.items() if value is not None)
