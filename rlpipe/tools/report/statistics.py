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
    """The mean of all runs, less the lowest and the highest quarter of them, rounded down."""
    scores = np.sort(np.concatenate(tasks, -1))
    cut = scores.shape[-1] // 4
    return np.asarray(scores[..., cut : scores.shape[-1] - cut].mean(-1))


def probability_of_improvement(ours: Scores, theirs: Scores) -> NDArray[np.float64]:
    """The probability that a run of ours beats one of theirs on a random task. A tie counts half."""
    signs = (np.sign(a[..., :, None] - b[..., None, :]) for a, b in zip(ours, theirs, strict=True))
    return np.asarray(np.mean([(1 + each.mean((-2, -1))) / 2 for each in signs], 0))


def interval(statistic: Callable[..., NDArray[np.float64]], *samples: Scores) -> tuple[float, float]:
    """The 95% percentile interval of a stratified bootstrap, which draws each task's runs anew from that task's."""
    rng = np.random.default_rng(0)
    drawn = ([rng.choice(np.sort(runs), (_RESAMPLES, len(runs))) for runs in tasks] for tasks in samples)
    low, high = np.percentile(statistic(*drawn), [2.5, 97.5])
    return float(low), float(high)
