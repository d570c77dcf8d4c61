"""Losses and targets that several off-policy algorithms share. Each takes a batch from replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.functional.gaussian import squashed_gaussian
from rlpipe.functional.losses import huber_loss, quantile_huber_loss
from rlpipe.model.distributions import Categorical
from rlpipe.model.dqn import ActionValues, QNetwork
from rlpipe.policy.action_values import action_value, best_action, mean_values
from rlpipe.policy.batches import replay_loss
from rlpipe.policy.memory import recall, recall_next, row_mean
from rlpipe.policy.settings import DelayedLearnSettings
from rlpipe.policy.target import TargetNetwork


def next_q_value(target_network: QNetwork, batch: Batch, chooser: QNetwork | None = None) -> Tensor:
    """The target network's value of the best next action, as `[batch, quantiles]`.

    In double DQN (van Hasselt et al., 2016) the online network is the `chooser` of that action.
    """
    next_q = target_network(recall_next(target_network, batch))
    choices = next_q if chooser is None else chooser(recall_next(chooser, batch))
    return action_value(next_q, best_action(choices, batch.get("next_action_mask")))


def q_learning_losses(q: Tensor, target: Tensor, huber: bool) -> Tensor:
    """Each row's squared or Huber TD error, or with several quantiles its quantile Huber loss.

    `q` and `target` are `[batch, quantiles]`, and the result is `[batch]`.
    """
    if q.shape[1] > 1:
        return quantile_huber_loss(q, target)
    error = target - q
    return (huber_loss(error) if huber else error * error).squeeze(1)


def clone_kl(cloned: ActionValues, scores: ActionValues, batch: Batch, temperature: float = 1.0) -> Tensor:
    """Each row's KL divergence from a clone's softmax to that of `scores`, which are logits or Q-values."""
    mask = batch.get("action_mask")
    pairs = zip(mean_values(cloned, mask), mean_values(scores, mask), strict=True)
    kl = [Categorical(ours / temperature).kl_from(Categorical(theirs / temperature).params) for theirs, ours in pairs]
    return torch.stack(kl).sum(0)


def twin_q_values(critic: Callable[[Any, Tensor], tuple[Tensor, Tensor]], batch: Batch) -> Tensor:
    """Both critics' values of the recorded actions, as `[batch, 2]`."""
    return torch.stack(critic(recall(critic, batch), batch.action), 1)


def squared_td_loss(batch: Batch, q: Tensor, target: Tensor, penalty: Tensor | None = None) -> tuple[Tensor, Metrics]:
    """The mean squared error of the critics' `q`, `[batch, critics]`, to one `target`, `[batch]`.

    Any `penalty`, `[batch]`, is added to each row's loss. The metrics are `critic_loss`, `q_value` and the priorities.
    """
    error = target[:, None] - q
    losses = error.square().mean(1)
    loss, priorities = replay_loss(batch, losses if penalty is None else losses + penalty, error.abs())
    return loss, {"critic_loss": loss, "q_value": row_mean(batch, q.detach()), **priorities}


def soft_actor_loss(model: Any, batch: Batch, alpha: Tensor) -> tuple[Tensor, Metrics]:
    """SAC's actor loss for a `QActorCritic` (Haarnoja et al., 2018): `mean(alpha * log pi(a|s) - min Q(s, a))`.

    The action is drawn with the standard normal `batch.noise`. The metrics are `policy_loss`, `entropy` and `alpha`.
    """
    policy = model.actor(recall(model.actor, batch))
    action, log_prob = squashed_gaussian(policy.mean, policy.log_std, batch.noise)
    loss = row_mean(batch, alpha * log_prob - torch.minimum(*model.critic(recall(model.critic, batch), action)))
    return loss, {"policy_loss": loss, "entropy": -row_mean(batch, log_prob), "alpha": alpha}


def smoothed_next_value(
    target_actor: TargetNetwork, target_critic: TargetNetwork, batch: Batch, learn: DelayedLearnSettings
) -> Tensor:
    """TD3's next value (Fujimoto et al., 2018): `min Q'(s', clip(pi'(s') + clip(noise)))`, as `[batch]`.

    `batch.noise` is standard normal.
    """
    action = learn.smoothed(target_actor(recall_next(target_actor, batch)).mean.tanh(), batch.noise)
    return torch.minimum(*target_critic(recall_next(target_critic, batch), action))
