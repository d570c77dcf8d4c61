"""Checks of a model's output, for `Policy.output_problem`. Each returns what is wrong, or None."""

from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.model.distributions import Distribution, Gaussian
from rlpipe.policy.memory import recall


def action_problem(outputs: object, count: int, env: EnvDescription) -> str | None:
    """Check the action that `greedy` or `explore` returned for `count` observations. Return the problem, or None."""
    if not (isinstance(outputs, dict) and isinstance(action := outputs.get("action"), Tensor)):
        return f'it should return {{"action": tensor}}, but returned a {type(outputs).__name__}'
    example = env.actions.sample(count, np.random.default_rng(0))
    if action.shape == example.shape and action.is_floating_point() == (example.dtype.kind == "f"):
        return None
    needed, found = f"{example.dtype} of shape {list(example.shape)}", f"{action.dtype} of shape {list(action.shape)}"
    return f"the action should be {needed}, but is {found}"


def actor_critic_problem(distribution: Distribution, value: Tensor, inputs: Batch, env: EnvDescription) -> str | None:
    """Check an actor-critic's action distribution and state values against `env`. Return the problem, or None."""
    if isinstance(distribution, Tensor):
        return "it returned a tensor for the policy; wrap that in rlpipe.model.Categorical or Gaussian"
    if value.shape != (len(inputs),):
        return f"its values should have shape {[len(inputs)]}, but have {list(value.shape)}"
    actions, action = env.actions, distribution.mode()
    fits = action.shape == actions.sample(len(inputs), np.random.default_rng(0)).shape
    if action.is_floating_point():
        kind, size = "continuous", action.shape[-1]
        fits = fits and bool(actions.dimensions)
    else:
        kind, size = "discrete", distribution.params.shape[-1]
        fits = fits and not actions.dimensions and size == sum(actions.choices)
    return None if fits else f"it should offer {actions.size} {actions.kind} actions, but offers {size} {kind} ones"


def twin_critic_problem(model: Any, inputs: Batch, env: EnvDescription) -> str | None:
    """Check that a model follows `rlpipe.model.QActorCritic` for `env`. Return the problem, or None."""
    return _actor_problem(model, inputs, env, None)


def ensemble_problem(model: Any, inputs: Batch, env: EnvDescription, least_quantiles: int = 1) -> str | None:
    """Check that a model's outputs are shaped like `rlpipe.model.EnsembleQAC`'s. Return the problem, or None."""
    return _actor_problem(model, inputs, env, least_quantiles)


def _actor_problem(model: Any, inputs: Batch, env: EnvDescription, least_quantiles: int | None) -> str | None:
    """Check the actor, and then the critic: an ensemble if `least_quantiles` is given, and otherwise twins."""
    needed = [len(inputs), env.actions.dimensions]
    policy = model.actor(recall(model.actor, inputs))
    if not isinstance(policy, Gaussian) or list(policy.mean.shape) != needed:
        return f"its actor should return an rlpipe.model.Gaussian whose mean has shape {needed}"
    values = model.critic(recall(model.critic, inputs), policy.mean)
    if least_quantiles:
        fits = isinstance(values, Tensor) and values.ndim == 3 and values.shape[2] >= least_quantiles
        return None if fits else f"its critic should return [batch, critics, at least {least_quantiles} quantiles]"
    if isinstance(values, Tensor) or [list(value.shape) for value in values] != [needed[:1]] * 2:
        return f"its critic should return two tensors of shape {needed[:1]}"
    return None
