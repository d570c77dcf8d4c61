"""Each group's final scores, with their statistics and flags for unreliable comparisons."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import numpy as np

from rlpipe.tools.report import statistics
from rlpipe.tools.report.groups import Groups, Record, labels_of
from rlpipe.utils.errors import UsageError

FEW_RUNS = 5

_MOST_PAIRED = 6  # groups of one task; of more, only the best is compared with the others
_OF_THE_TASK = ("env.env_id", "env.eval_env_id", "env.kwargs", "env.wrappers")
_WITH_THE_TASK = (
    "env.",
    "policy.model.obs_shape",
    "policy.model.action_",
    "max_env_step",
    "policy.max_updates",
    "policy.dataset",
)


@dataclass
class Row:
    """A group of runs, or one method's groups on several tasks."""

    label: str
    tasks: statistics.Scores
    flags: list[str] = field(default_factory=list)

    @property
    def runs(self) -> int:
        return sum(map(len, self.tasks))

    @property
    def figures(self) -> list[float | None]:
        """The mean, the interquartile mean (IQM), and the bounds of the IQM's 95% confidence interval."""
        if not self.runs:
            return [None] * 4
        has_spread = min(map(len, self.tasks)) > 1
        ends = statistics.interval(statistics.interquartile_mean, self.tasks) if has_spread else (None, None)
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
            by_task[_part(group[0], _OF_THE_TASK, True)].append(index)
    for indices in by_task.values():
        budgets = {index: groups[index][0].budget for index in indices}
        for index in indices if len(set(budgets.values())) > 1 else ():
            unit = "steps" if groups[index][0].clock == "env_step" else "updates"
            rows[index].flags.append(f"its budget of {budgets[index]} {unit} differs from another group's")
    overall = _overall(groups, rows, list(by_task.values()))
    rivals = [*([rows[index] for index in indices] for indices in by_task.values()), overall]
    return Comparison(metric, groups, rows, overall, [each for some in rivals for each in _improvements(some)])


def _row(label: str, group: Sequence[Record], metric: str) -> Row:
    ended = [run for run in group if run.summary.get("status") in ("finished", "solved")]
    scored = [run for run in ended if metric in run.last]
    lengths = {run.summary.get(run.clock) for run in scored}
    findings = {
        f"{len(group) - len(ended)} unfinished left out": len(ended) < len(group),
        f"{len(ended) - len(scored)} without {metric} left out": len(scored) < len(ended),
        "too few seeds for a reliable interval": 0 < len(scored) < FEW_RUNS,
        "a seed is repeated": max(Counter(run.seed for run in scored).values(), default=0) > 1,
        "unequal lengths": len(lengths) > 1,
        "ended by env.stop_value": any(run.summary["status"] == "solved" for run in scored),
        "the final weights were not evaluated": metric.startswith("eval_") and any(map(_is_stale, scored)),
    }
    return Row(label, [np.array([run.last[metric] for run in scored], float)], [x for x in findings if findings[x]])


def _is_stale(run: Record) -> bool:
    """Whether the final weights were never evaluated."""
    return bool(run.summary["status"] == "finished" and run.evaluated_at < run.summary.get("train_iter", 0))


def _overall(groups: Groups, rows: list[Row], tasks: list[list[int]]) -> list[Row]:
    """Aggregate each method over tasks, with each task's scores min-max normalised over this report's runs."""
    methods: dict[str, dict[int, int]] = defaultdict(dict)
    for task, indices in enumerate(tasks):
        for index in indices:
            if methods[_part(groups[index][0], _WITH_THE_TASK, False)].setdefault(task, index) != index:
                return []  # two groups that differ only in what is taken to belong to the task
    whole = [list(each.values()) for each in methods.values() if len(each) == len(tasks)]
    if len(tasks) < 2 or len(whole) < 2:
        return []
    pooled = [np.concatenate([rows[index].tasks[0] for index in indices]) for indices in tasks]
    overall = []
    for label, indices in zip(labels_of([groups[each[0]] for each in whole]), whole, strict=True):
        scaled = [
            (rows[x].tasks[0] - all_.min()) / (np.ptp(all_) or 1) for x, all_ in zip(indices, pooled, strict=True)
        ]
        flags = ["a group of it is flagged"] * any(rows[index].flags for index in indices)
        overall.append(Row(f"{label}, over {len(tasks)} tasks", scaled, flags))
    return overall


def _improvements(rows: list[Row]) -> list[Improvement]:
    ranked = [row for row in rows if min(map(len, row.tasks)) > 1]
    ranked.sort(key=lambda row: -float(statistics.interquartile_mean(row.tasks)))
    pairs = combinations(ranked, 2) if len(ranked) <= _MOST_PAIRED else [(ranked[0], row) for row in ranked[1:]]
    chance = statistics.probability_of_improvement
    return [
        Improvement(a.label, b.label, float(chance(a.tasks, b.tasks)), *statistics.interval(chance, a.tasks, b.tasks))
        for a, b in pairs
    ]


def _part(run: Record, prefixes: tuple[str, ...], inside: bool) -> str:
    return repr(
        sorted(item for item in run.settings.items() if item[0].startswith(prefixes) == inside and item[1] is not None)
    )
