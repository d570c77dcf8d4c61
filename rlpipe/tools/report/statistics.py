"""Statistics for a handful of runs (Agarwal et al., 2021). Scores come as a list of arrays, one for each task."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

Scores = Sequence[NDArray[np.float64]]
"""Each task's runs are on the last axis. Any axes before it are replicates, and a statistic keeps those."""

FEWEST_RUNS = 5
"""Fewer runs get no interval for their score: they would too often all miss an outcome, such as a failure to learn."""

_RESAMPLES, _BLOCK = 2000, 500
_Z_95 = 1.959964


def mean(tasks: Scores) -> NDArray[np.float64]:
    """The mean of the tasks' means."""
    return np.asarray(np.mean([runs.mean(-1) for runs in tasks], 0))


def interquartile_mean(tasks: Scores) -> NDArray[np.float64]:
    """The mean of all runs, less the lowest and the highest quarter of them, rounded down.

    Where tasks have unequal numbers of runs, each task weighs the same, and a quarter of the weight is cut at each end.
    """
    scores, counts = np.concatenate(tasks, -1), [runs.shape[-1] for runs in tasks]
    if len(set(counts)) == 1:
        cut = sum(counts) // 4
        return np.asarray(np.sort(scores)[..., cut : sum(counts) - cut].mean(-1))
    order = scores.argsort(-1)
    weights = np.repeat(1 / (len(counts) * np.array(counts)), counts)[order]
    upper = weights.cumsum(-1)
    kept = upper.clip(0.25, 0.75) - (upper - weights).clip(0.25, 0.75)
    return np.asarray(np.average(np.take_along_axis(scores, order, -1), -1, kept))


def probability_of_improvement(ours: Scores, theirs: Scores) -> float:
    """The probability that a run of ours beats one of theirs on a random task. A tie counts half."""
    shares = []
    for a, b in zip(ours, map(np.sort, theirs), strict=True):
        beaten, beaten_or_tied = b.searchsorted(a, "left"), b.searchsorted(a, "right")
        shares.append((beaten + beaten_or_tied).mean() / (2 * len(b)))
    return float(np.mean(shares))


def improvement_interval(ours: Scores, theirs: Scores) -> tuple[float, float]:
    """The 95% confidence interval of `probability_of_improvement`: Wilson's, with a continuity correction.

    Whatever the scores' distribution, the estimate varies no more than the share of wins among independent pairs of
    runs, of which there are as many as the smaller group has runs. So the interval is that of such a share.
    """
    share, pairs = probability_of_improvement(ours, theirs), len(ours) * min(map(len, [*ours, *theirs]))

    def lower_end(share: float) -> float:
        share, weight = max(0.0, share - 0.5 / pairs), _Z_95**2 / pairs
        half = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
        return max(0.0, (share + weight / 2 - half) / (1 + weight))

    return lower_end(share), 1 - lower_end(1 - share)


def interval(tasks: Scores) -> tuple[float, float] | None:
    """The 95% confidence interval of the interquartile mean, or None if the runs are too few or all score the same.

    It spans two intervals from a bootstrap stratified by task: the percentiles, which follow skewed scores but are too
    close together with few runs, and Student's t times the standard error, which allows for few runs.
    """
    fewest = min(map(len, tasks))
    if fewest < FEWEST_RUNS or not any(np.ptp(runs) for runs in tasks):
        return None
    rng, ordered = np.random.default_rng(0), [np.sort(runs) for runs in tasks]
    blocks = range(_RESAMPLES // _BLOCK)
    drawn = np.concatenate([interquartile_mean([rng.choice(x, (_BLOCK, len(x))) for x in ordered]) for _ in blocks])
    low, high = np.percentile(drawn, [2.5, 97.5])
    centre = interquartile_mean(tasks)
    half = t_95(fewest - 1) * drawn.std() * math.sqrt(fewest / (fewest - 1))  # the bootstrap's variance is biased
    return float(min(low, centre - half)), float(max(high, centre + half))


@cache
def t_95(freedom: int) -> float:
    """The two-sided 95% critical value of Student's t with `freedom` degrees of freedom, by numerical integration.

    With t = sqrt(freedom) tan(angle), the angle has a density proportional to cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95 * mass[-1], mass, edges[1:])))
