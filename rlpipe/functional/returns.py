"""Return estimators. Each takes NumPy arrays, or tensors on any device, and returns the same kind."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

A = TypeVar("A", NDArray[Any], "Tensor")


def episode_continues(terminated: A, truncated: A, stream: A) -> A:
    """Whether row `t + 1` of a rollout is the next step of row `t`'s episode. All shapes are `[steps, envs]`."""
    continues = ~(terminated | truncated)
    continues[:-1] &= stream[:-1] == stream[1:]
    continues[-1] = False
    return continues


def td_target(reward: A, discount: A | float, next_value: A) -> A:
    """The temporal-difference target, `reward + discount * next_value` (Sutton, 1988).

    `reward` and `discount` are `[batch]`, and `discount` is 0 after termination. `next_value` is `[batch]`, or
    `[batch, n]` for quantiles, atoms or an ensemble. The target has its shape.
    """
    if next_value.ndim == 1:
        return reward + discount * next_value
    return (reward + discount * next_value.T).T


def n_step_return(reward: A, valid: A, gamma: float) -> tuple[A, A]:
    """The n-step return of each window, and the discount of its bootstrap value (Watkins, 1989).

        total = sum over k < m of gamma^k * reward[k]        discount = gamma^m

    `reward` and `valid` are `[n, batch]`, and a window of m steps is valid in its first m rows. Both results are
    `[batch]`.
    """
    steps = valid.cumsum(0)
    return (gamma ** (steps - 1) * valid * reward).sum(0), gamma ** steps[-1]


def gae(reward: A, value: A, next_value: A, terminated: A, continues: A, gamma: float, lam: float) -> A:
    """Generalised advantage estimation (Schulman et al., 2016). All shapes are `[steps, envs]`.

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * lam * continues[t] * advantage[t + 1]

    Only termination drops the bootstrap. A time limit, or the end of the rollout, just cuts the sum.
    """
    return discounted_sum(reward + gamma * _zeroed(next_value, terminated) - value, gamma * lam * continues)


def lambda_return(reward: A, next_value: A, terminated: A, continues: A, gamma: float, lam: float) -> A:
    """The lambda-return (Sutton, 1988), or Q(lambda) (Peng and Williams, 1996) if `next_value` is the greatest Q.

        G[t] = reward[t] + gamma * ((1 - lam) * next_value[t] + lam * G[t + 1])

    Where the episode does not continue, `next_value[t]` stands for `G[t + 1]`, and after termination both are 0.
    All shapes are `[steps, envs]`.
    """
    bootstrap = gamma * _zeroed(next_value, terminated)
    return discounted_sum(reward + bootstrap - lam * (bootstrap * continues), gamma * lam * continues)


def vtrace(
    reward: A,
    value: A,
    next_value: A,
    ratio: A,
    terminated: A,
    continues: A,
    gamma: float,
    lam: float = 1.0,
    rho_limit: float = 1.0,
    c_limit: float = 1.0,
) -> tuple[A, A]:
    """V-trace's value targets and policy-gradient advantages (Espeholt et al., 2018).

        rho = min(ratio, rho_limit)        c = lam * min(ratio, c_limit)
        target[t] = value[t] + rho[t] * delta[t] + gamma * c[t] * (target[t + 1] - value[t + 1])
        advantage[t] = rho[t] * (reward[t] + gamma * target[t + 1] - value[t])

    `ratio` is the importance ratio, current policy over behaviour policy. `delta` and the ends of episodes are as in
    `gae`. All shapes are `[steps, envs]`.
    """
    rho, delta = ratio.clip(max=rho_limit), reward + gamma * _zeroed(next_value, terminated) - value
    correction = discounted_sum(rho * delta, gamma * lam * ratio.clip(max=c_limit) * continues)
    delta[:-1] += gamma * correction[1:] * continues[:-1]
    return value + correction, rho * delta


def discounted_sum(terms: A, decay: A) -> A:
    """In place, from the last step back: `terms[t] += decay[t] * terms[t + 1]`.

    This is a doubling scan (Hillis and Steele, 1986), so it takes log2(steps) passes. Before each, `terms[t]` is the
    sum over `span` steps from `t`, and `decay[t]` is the product over those.
    """
    span, decay = 1, decay[:-1]
    if isinstance(decay, np.ndarray) and terms.dtype == np.float32:  # NumPy is slow at mixing precisions
        decay = decay.astype(np.float32)
    with np.errstate(under="ignore"):  # long products rightly round to 0
        while span < len(terms):
            terms[:-span] += decay * terms[span:]
            decay = decay[:-span] * decay[span:]
            span *= 2
    return terms


def _zeroed(values: A, where: A) -> A:
    """Set `values` to 0 at `where`. Unlike multiplying by a mask, this also removes NaNs."""
    return np.where(where, 0, values) if isinstance(values, np.ndarray) else values.masked_fill(where, 0)
