"""For algorithms with a stochastic policy and a state value: running the network, and estimating advantages."""

import math
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.tensors import CPU, network_input, to_tensors
from rlpipe.data.batch import Batch, holds_tensors, leaves, to_arrays
from rlpipe.functional.returns import episode_continues, gae
from rlpipe.model.distributions import Distribution
from rlpipe.policy.base import Policy

_CHUNK = 1024  # observations valued at once, which bounds the memory that images take
_NUMBERS_AT_ONCE = 2**24  # on a GPU, which small chunks would leave idle


@runtime_checkable
class HasValues(Protocol):
    """A policy with a state-value function. `gae_estimator` adds `advantage` and `value_target` to its rollouts."""

    def state_value(self, inputs: Batch) -> Tensor:
        """The value `[batch]` of each row of `inputs.obs`, in units of reward."""


def actor_critic_outputs(network: Any, inputs: Batch) -> tuple[Distribution, Tensor, dict[str, Tensor]]:
    """Run an `ActorCritic` or a `RecurrentActorCritic` on `inputs.obs`, and apply any action mask.

    Returns the distribution, the values, and a dict with a recurrent network's `next_state`.
    """
    memory = (inputs.state, inputs.get("linked")) if "state" in inputs else ()
    distribution, value, *state = network(network_input(inputs.obs), *memory)
    if "action_mask" in inputs and not isinstance(distribution, Tensor):
        distribution = distribution.masked(inputs.action_mask)
    return distribution, value, {"next_state": state[0]} if memory else {}


def estimate_advantages(policy: Policy[Any], rollout: Batch, revalue: bool = False) -> Batch:
    """Add GAE's `advantage` and `value_target` to a `[steps, envs]` rollout. The policy must follow `HasValues`.

    The values are the rollout's own, or the present critic's if it has none or with `revalue`.
    """
    steps = rollout.select("reward", "terminated", "truncated", "stream", "value")
    # On a CPU, NumPy is the quicker at these short operations, and shares the tensors' memory.
    where = to_arrays if policy.device == CPU or not holds_tensors(rollout.reward) else lambda tensors: tensors
    steps = where(steps)
    if revalue or "value" not in steps:
        steps.value = where(state_values(policy, rollout.select("obs", "state").flatten())).reshape(steps.reward.shape)

    continues = episode_continues(steps.terminated, steps.truncated, steps.stream)
    ahead = Batch({name: rollout[f"next_{name}"] for name in ("obs", "state") if f"next_{name}" in rollout})
    if holds_tensors(continues):  # picking the ends out would wait for the device
        next_value = state_values(policy, ahead.flatten()).reshape(continues.shape)
        next_value = torch.where(continues, steps.value.roll(-1, 0), next_value)
    else:
        next_value = np.roll(steps.value, -1, axis=0)
        next_value[~continues] = to_arrays(state_values(policy, ahead[~continues]))

    settings = policy.settings
    terminated = steps.terminated & (not settings.learn.ignore_done)
    reward = where(policy.reward_scale(to_tensors(steps.reward, policy.device)))
    advantage = gae(reward, steps.value, next_value, terminated, continues, settings.gamma, settings.collect.gae_lambda)
    advantage = advantage.astype(np.float32, copy=False) if isinstance(advantage, np.ndarray) else advantage
    estimates = Batch(value=steps.value, advantage=advantage, value_target=advantage + steps.value)
    if holds_tensors(rollout.reward):
        estimates = to_tensors(estimates, policy.device)
    return Batch(rollout, **dict(estimates.items()))


def state_values(policy: Any, inputs: Batch) -> Tensor:
    """The present critic's value of each row of `inputs.obs`."""
    training, size = policy.model.training, _CHUNK
    if policy.device != CPU:
        size = max(size, _NUMBERS_AT_ONCE // sum(math.prod(leaf.shape[1:]) for _, leaf in leaves(inputs)))
    policy.compute_backend.set_training(False)
    with torch.no_grad():
        chunks = (to_tensors(inputs[at : at + size], policy.device) for at in range(0, len(inputs), size))
        values = torch.cat([policy.state_value(chunk) for chunk in chunks])
    policy.compute_backend.set_training(training)
    return values
