"""For algorithms with a stochastic policy and a state value: the loss, and estimating advantages."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch, holds_tensors, is_plain, leaves, to_arrays
from rlpipe.functional.losses import value_loss
from rlpipe.functional.returns import episode_continues, gae
from rlpipe.model.distributions import Distribution
from rlpipe.policy.base import Policy

_SMALL_ROW = 1024  # numbers; up to this, Python takes more time than arithmetic
_CHUNK = 1024  # observations valued at once, which bounds the memory that images take
_NUMBERS_AT_ONCE = 2**24  # on a GPU, which small chunks would leave idle


@runtime_checkable
class HasValues(Protocol):
    """A policy with a state-value function. `gae_estimator` adds `advantage` and `value_target` to its rollouts."""

    def state_value(self, inputs: Batch) -> Tensor:
        """The value `[batch]` of each row of `inputs.obs`, in rewards as `reward_scale` gives them."""


class LossWeights(Protocol):
    """The keys of `policy.learn` that `actor_critic_loss` reads."""

    value_weight: float
    entropy_weight: float


def actor_critic_loss(
    policy_loss: Tensor, distribution: Distribution, value: Tensor, batch: Batch, learn: LossWeights
) -> tuple[Tensor, Metrics]:
    """`policy_loss + value_weight * (value - batch.value_target)^2 / 2 - entropy_weight * entropy` (Mnih et al., 2016).

    The metrics are `loss`, `policy_loss`, `value_loss` and `entropy`.
    """
    critic_loss = value_loss(value, batch.value_target)
    entropy = distribution.entropy().mean()
    loss = policy_loss + learn.value_weight * critic_loss - learn.entropy_weight * entropy
    return loss, {"loss": loss, "policy_loss": policy_loss, "value_loss": critic_loss, "entropy": entropy}


def estimate_advantages(policy: Policy[Any], rollout: Batch, revalue: bool = False) -> Batch:
    """Add GAE's `advantage` and `value_target` to a `[steps, envs]` rollout. The policy must follow `HasValues`.

    The values are the rollout's own, or the present critic's if it has none or with `revalue`.
    """
    # On a CPU, NumPy is quicker at these short operations, and shares the tensors' memory.
    has_tensors = holds_tensors(rollout["reward"])
    in_numpy = policy.device == CPU or not has_tensors

    def convert(tensors: Any) -> Any:
        return to_arrays(tensors) if in_numpy else tensors

    terminated, truncated, stream = (convert(rollout[name]) for name in ("terminated", "truncated", "stream"))
    continues = episode_continues(terminated, truncated, stream)
    if revalue or "value" not in rollout:
        value = convert(state_values(policy, rollout.select("obs", "state").flatten())).reshape(continues.shape)
    else:
        value = convert(rollout["value"])

    ahead = next_inputs(policy, rollout)
    if in_numpy:
        ends = np.divmod(np.flatnonzero(~continues), continues.shape[1])  # quicker to index with than the mask
        next_value: Any = np.concatenate([value[1:], value[:1]])
        next_value[ends] = to_arrays(state_values(policy, convert(ahead)[ends]))
    else:  # picking the ends out would wait for the device
        next_value = state_values(policy, ahead.flatten()).reshape(continues.shape)
        next_value = torch.where(continues, value.roll(-1, 0), next_value)

    settings = policy.settings
    terminated = terminated & (not settings.learn.ignore_done)
    reward = convert(policy.reward_scale(to_tensors(rollout["reward"], policy.device)))
    advantage = gae(reward, value, next_value, terminated, continues, settings.gamma, settings.collect.gae_lambda)
    if isinstance(advantage, np.ndarray):
        advantage = advantage.astype(np.float32, copy=False)
    estimates = {"value": value, "advantage": advantage, "value_target": advantage + value}
    if has_tensors:
        estimates = {name: to_tensors(each, policy.device) for name, each in estimates.items()}
    return Batch(rollout, **estimates)


def next_inputs(policy: Policy[Any], rollout: Batch) -> Batch:
    """The `obs`, and any recurrent `state`, that follow each step of a `[steps, envs]` rollout."""
    inputs = Batch(obs=rollout.next_obs)
    if "next_state" in rollout:
        rows = rollout.select("next_state", "action", "reward").flatten()
        inputs.state = policy.state_after(rows.next_state, rows.action, rows.reward).reshape(rollout.next_state.shape)
    return inputs


def state_values(policy: Any, inputs: Batch) -> Tensor:
    """The present critic's value of each row of `inputs.obs`."""
    compute, training = policy.compute_backend, policy.model.training
    row_size = sum(math.prod(leaf.shape[1:]) for _, leaf in leaves(inputs))
    compute.set_training(False)
    if policy.device == CPU and row_size <= _SMALL_ROW and is_plain(inputs):
        values = torch.from_numpy(compute.on_rows(_values, policy, inputs)["value"])
    else:
        size = _CHUNK if policy.device == CPU else max(_CHUNK, _NUMBERS_AT_ONCE // row_size)
        chunks = (to_tensors(inputs[at : at + size], policy.device) for at in range(0, len(inputs), size))
        values = torch.cat([_values(policy, chunk)["value"] for chunk in chunks])
    compute.set_training(training)
    return values


def _values(policy: HasValues, inputs: Batch) -> dict[str, Tensor]:
    with torch.no_grad():
        return {"value": policy.state_value(inputs).contiguous()}
