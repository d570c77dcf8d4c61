"""The parts of PPO that its single-agent and multi-agent forms share: the loss, the epochs and the value scale."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch
from rlpipe.functional.losses import clipped_surrogate_loss
from rlpipe.model.distributions import Distribution
from rlpipe.model.normalizer import RunningMoments, standardize
from rlpipe.policy.actor_critic import actor_critic_loss
from rlpipe.policy.batches import agreed, minibatch_updates, valid_rows
from rlpipe.policy.rewards import RewardScale
from rlpipe.policy.settings import ClippedLearnSettings
from rlpipe.utils.settings import Positive, PositiveCount, Size

_GUARD_WEIGHT = 10.0


class ProximalLearnSettings(ClippedLearnSettings):
    """`policy.learn` of PPO, IPPO and MAPPO."""

    epoch_per_collect: PositiveCount = 10
    """Epochs over each rollout."""
    adv_norm: bool = True
    """Standardise the advantages of each rollout."""
    value_norm: bool = True
    """Train the critic on returns divided by their running standard deviation."""
    clip_schedule: Literal["constant", "linear"] = "constant"
    """The schedule of `clip_ratio`: `linear` anneals it to 0 at `max_env_step`."""
    target_kl: Positive | None = None
    """Early stopping: skip the remaining epochs once an epoch's mean KL divergence exceeds this."""
    kl_guard: Positive | None = 0.1
    """Penalise a minibatch's KL divergence above this threshold, to prevent policy collapse. Null turns it off."""
    sequence_length: Size = 16
    """For a recurrent model: the steps of backpropagation through time. It must divide `batch_size`."""


def ppo_loss(
    distribution: Distribution, value: Tensor, batch: Batch, learn: ClippedLearnSettings
) -> tuple[Tensor, Metrics]:
    """PPO's loss (Schulman et al., 2017, equation 9): the clipped surrogate, the value loss and the entropy bonus.

    `batch` has `action`, `log_prob`, `advantage`, `value_target`, and the clip range as `clip`.
    """
    log_prob = distribution.log_prob(batch.action)
    policy_loss, surrogate_metrics = clipped_surrogate_loss(log_prob, batch.log_prob, batch.advantage, batch.clip)
    loss, metrics = actor_critic_loss(policy_loss, distribution, value, batch, learn)
    return loss, metrics | surrogate_metrics


def with_kl_guard(loss: Tensor, metrics: Metrics, limit: float | None) -> tuple[Tensor, Metrics]:
    """Add a penalty on `approx_kl` above `limit`, since momentum can carry probability ratios past the clip range."""
    if limit is not None:
        loss = loss + _GUARD_WEIGHT * (metrics["approx_kl"] - limit).relu()
    return loss, metrics


def explained_variance(rollout: Batch) -> Tensor:
    """`1 - Var[value_target - value] / Var[value_target]`: 1 for a perfect critic, and 0 for a constant one."""
    rows = valid_rows(rollout.select("value_target", "advantage", "valid").flatten())
    variance = rows.value_target.var(correction=0)
    return torch.where(variance > 0, 1 - rows.advantage.var(correction=0) / variance, 0)


def with_metrics(updates: Iterator[Metrics], **more: Tensor) -> Iterator[Metrics]:
    """Add metrics of a whole rollout to its first update."""
    for metrics in updates:
        yield {**metrics, **more}
        break
    yield from updates


def normalize_targets(rows: Batch, value_scale: Tensor, learn: ProximalLearnSettings) -> Batch:
    """Return `rows` with `value_target` in the critic's units, and with `learn.adv_norm` a standardised `advantage`."""
    advantage = standardize(rows.advantage) if learn.adv_norm else rows.advantage
    return Batch(rows, advantage=advantage, value_target=rows.value_target / value_scale)


def ppo_epochs(
    update: Callable[[Batch], Metrics],
    rows: Batch,
    learn: ProximalLearnSettings,
    remaining: float,
    rng: np.random.Generator,
    *,
    recompute: Callable[[], Batch] | None = None,
    sequence_length: int = 1,
) -> Iterator[Metrics]:
    """Yield `update(minibatch)` over the epochs of `rows`, stopping early at `learn.target_kl`.

    Each minibatch gets the scheduled `clip`. If given, `recompute()` returns the rows of each epoch after the first.
    """
    share = remaining if learn.clip_schedule == "linear" else 1
    clip = rows.advantage.new_full((), learn.clip_ratio * share)
    for epoch in range(learn.epoch_per_collect):
        if epoch and recompute:
            rows = recompute()
        kl = []
        for metrics in minibatch_updates(update, rows, learn.batch_size, rng, sequence_length, clip=clip):
            kl.append(metrics["approx_kl"])
            yield metrics
        if learn.target_kl and agreed(torch.stack(kl).mean() > learn.target_kl):
            break


class HasValueScale(Protocol):
    """A policy whose critic's output, times `value_scale`, is in rewards as `reward_scale` gives them."""

    settings: Any
    reward_scale: RewardScale
    returns: RunningMoments
    rewards: RunningMoments
    least_value_scale: float

    @property
    def value_scale(self) -> Tensor: ...


def adapt_value_scale(policy: HasValueScale, rollout: Batch) -> None:
    """Set `policy.value_scale` to the value targets' running standard deviation, capped by a bound from the rewards.

    Targets bootstrap from the critic, so a critic that drifts would raise its own scale, and so drift faster.
    """
    rows, gamma = valid_rows(rollout.select("value_target", "reward", "valid").flatten()), policy.settings.gamma
    policy.returns.update(rows.value_target)
    scale = policy.returns.var.sqrt()
    if "reward" in rows and gamma < 1:
        policy.rewards.update(policy.reward_scale(rows.reward))
        limit = 2 * (policy.rewards.var + policy.rewards.mean.square()).sqrt() / (1 - gamma)
        scale = scale.minimum(limit.maximum(policy.value_scale))
    policy.value_scale.copy_(scale.clamp(min=policy.least_value_scale))


def adopt_value_scale(policy: HasValueScale, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Prepare to fine-tune `weights`, and return them with a `value_scale` if they lack one, as BC's do.

    Their own scale becomes a lower bound, since shrinking it would undo the trained critic.
    """
    if "value_scale" in weights:
        policy.least_value_scale = float(weights["value_scale"])
    return {"value_scale": policy.value_scale, **weights}
