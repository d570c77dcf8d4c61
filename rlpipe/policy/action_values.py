"""Action selection from Q-values: greedy and epsilon-greedy.

A Q-network gives means or quantiles, with a branch for each choice of a MultiDiscrete action. An action's value is the
mean of its branches' (Tavakoli et al., 2018), so the best action is the best option of each.
"""

import torch
from torch import Tensor

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.distributions import mask_scores, uniform_like
from rlpipe.model.dqn import ActionValues


def mean_values(q: ActionValues, mask: Tensor | None = None) -> list[Tensor]:
    """The Q-values of each branch as `[batch, options]`, with quantiles averaged and masked options at -1e30."""
    values = [branch.mean(2) if branch.ndim == 3 else branch for branch in _branches(q)]
    return values if mask is None else list(map(mask_scores, values, mask.split([x.shape[1] for x in values], 1)))


def best_action(q: ActionValues, mask: Tensor | None = None) -> Tensor:
    """The action with the highest Q-value, among those that `mask` allows."""
    best = [each.argmax(1) for each in mean_values(q, mask)]
    return best[0] if len(best) == 1 else torch.stack(best, 1)


def epsilon_greedy(q: ActionValues, inputs: Batch, generator: torch.Generator) -> Tensor:
    """The best action, or with probability `inputs.eps` a random one. `inputs.action_mask` applies to both."""
    values = mean_values(q)
    explores = uniform_like(values[0][:, :1], generator) < inputs.eps
    scores = [torch.where(explores, uniform_like(each, generator), each) for each in values]
    return best_action(scores, inputs.get("action_mask"))


def action_value(q: ActionValues, action: Tensor) -> Tensor:
    """The Q-value of `action` as `[batch, quantiles]`, where a mean counts as one quantile."""
    values = []
    for branch, option in zip(_branches(q), action.reshape(len(action), -1).unbind(1), strict=True):
        quantiles = branch if branch.ndim == 3 else branch.unsqueeze(2)
        values.append(quantiles.gather(1, option[:, None, None].expand(-1, 1, quantiles.shape[2])).squeeze(1))
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)


def inspect_values(q: ActionValues, inputs: Batch) -> dict[str, Tensor]:
    """For `Policy.inspect`: the `q_values` of all branches end to end, and the best action's `value`."""
    value = action_value(q, best_action(q, inputs.get("action_mask"))).mean(1)
    return {"q_values": torch.cat(mean_values(q), 1), "value": value}


def q_network_problem(q: ActionValues, inputs: Batch, env: EnvDescription) -> str | None:
    """For `Policy.output_problem`: what is wrong with the Q-values that a model gave for `inputs`, or None."""
    found = [list(each.shape) for each in _branches(q)]
    needed = [[len(inputs), options] for options in env.actions.choices]
    if [shape[:2] for shape in found] == needed:
        return None
    return f"it should return Q-values of shape {' and '.join(map(str, needed))}, but returned {str(found)[1:-1]}"


def _branches(q: ActionValues) -> list[Tensor]:
    return [q] if isinstance(q, Tensor) else list(q)
