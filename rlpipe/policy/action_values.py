"""Reading a Q-network's output, whether it has one choice or several, means or quantiles.

With several choices, an action's value is the mean of theirs. The best action is then the best option of each.
"""

import torch
from torch import Tensor

from rlpipe.model.distributions import restrict
from rlpipe.model.dqn import ActionValues


def branches(q: ActionValues) -> list[Tensor]:
    return [q] if isinstance(q, Tensor) else list(q)


def expected(q: ActionValues) -> list[Tensor]:
    """The mean return of each option of each choice, as `[batch, options]`."""
    return [branch.mean(2) if branch.ndim == 3 else branch for branch in branches(q)]


def best_action(q: ActionValues, mask: Tensor | None) -> Tensor:
    values = expected(q)
    if mask is not None:
        values = list(map(restrict, values, mask.split([each.shape[1] for each in values], 1)))
    best = [each.argmax(1) for each in values]
    return best[0] if len(best) == 1 else torch.stack(best, 1)


def value_of(q: ActionValues, action: Tensor) -> Tensor:
    """As `[batch, quantiles]`, where a mean counts as one quantile."""
    values = []
    for branch, option in zip(branches(q), action.reshape(len(action), -1).unbind(1), strict=True):
        quantiles = branch if branch.ndim == 3 else branch.unsqueeze(2)
        values.append(quantiles.gather(1, option[:, None, None].expand(-1, 1, quantiles.shape[2])).squeeze(1))
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)
