"""Return estimators, as pure functions of time-major arrays."""

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]


def continues(rollout: Batch) -> Flags:
    """Where row `t + 1` of a `[steps, envs]` rollout is the next step of row `t`'s episode."""
    linked: Flags = ~(rollout.terminated | rollout.truncated)
    linked[:-1] &= rollout.stream[:-1] == rollout.stream[1:]
    linked[-1] = False
    return linked


def gae(
    reward: Floats, value: Floats, next_value: Floats, terminated: Flags, linked: Flags, gamma: float, lam: float
) -> Floats:
    """Generalised advantage estimates (Schulman et al., 2016). All arrays are `[steps, envs]`.

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        A[t] = delta[t] + gamma * lam * linked[t] * A[t + 1]

    Only termination drops the bootstrap. A time limit, or the end of the rollout, just cuts the sum.
    """
    advantage = reward + gamma * np.where(terminated, 0, next_value) - value
    decay = gamma * lam * linked
    for t in range(len(advantage) - 2, -1, -1):
        advantage[t] += decay[t] * advantage[t + 1]
    return np.asarray(advantage, np.float32)


def n_step_return(reward: Floats, valid: Flags, gamma: float) -> tuple[Floats, Floats]:
    """The discounted sum of each window's rewards, and the discount of the value that follows it.

    `reward` and `valid` are `[n, batch]`; a window of m < n steps is valid in its first m rows.
    """
    weights = gamma ** np.arange(len(reward))[:, None] * valid
    return (weights * reward).sum(0).astype(np.float32), (gamma ** valid.sum(0)).astype(np.float32)
