"""Statistics for a handful of runs (Agarwal et al., 2021). Scores come as a list of arrays, one for each task."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Scores = Sequence[NDArray[np.float64]]
"""Each task's runs are on the last axis. Any axes before it are replicates, and a statistic keeps those."""

_RESAMPLES = 2000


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


def probability_of_improvement(ours: Scores, theirs: Scores) -> NDArray[np.float64]:
    """The probability that a run of ours beats one of theirs on a random task. A tie counts half."""
    signs = (np.sign(a[..., :, None] - b[..., None, :]) for a, b in zip(ours, theirs, strict=True))
    return np.asarray(np.mean([(1 + each.mean((-2, -1))) / 2 for each in signs], 0))


def interval(statistic: Callable[..., NDArray[np.float64]], *samples: Scores) -> tuple[float, float]:
    """The 95% confidence interval of `statistic`, from a percentile bootstrap stratified by task."""
    rng = np.random.default_rng(0)
    drawn = ([rng.choice(np.sort(runs), (_RESAMPLES, len(runs))) for runs in tasks] for tasks in samples)
    low, high = np.percentile(statistic(*drawn), [2.5, 97.5])
    return float(low), float(high)
