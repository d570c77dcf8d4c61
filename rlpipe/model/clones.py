"""Giving the weights of a cloned `VAC` to another algorithm's model, so that its greedy actions are the clone's."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.model.dqn import DQN, DQNModelSettings
from rlpipe.model.qac import QAC, DiscreteQAC, QACSettings
from rlpipe.model.vac import VAC
from rlpipe.utils.errors import UsageError

CLONE_TEMPERATURE = 0.01
"""A clone's logits times this are DQN's first advantages, in scaled rewards."""

_CRITIC = "critic.flattener."
_LEAST_LOG_STD = math.log(0.1)  # a clone of a deterministic expert has almost none, and so could not explore


def clone_architecture(model: dict[str, Any], schema: Any) -> dict[str, Any]:
    """The keys of a clone's `policy.model` that decide its actions, as the settings class `schema` names them."""
    if not issubclass(schema, QACSettings | DQNModelSettings):
        return model
    if model.get("rnn"):
        raise UsageError("init_from is a recurrent clone, which only ppo and impala can fine-tune; use one of those")
    of_actor = {key: value for key, value in model.items() if not key.startswith("critic_")}
    if issubclass(schema, QACSettings):
        return of_actor
    return {key.removeprefix("actor_"): value for key, value in of_actor.items()}


def weights_from_clone(clone: Mapping[str, Tensor], model: nn.Module, has_warm_up: bool) -> dict[str, Tensor]:
    """Weights for `model`, with the clone's actor and observation statistics. The rest are the model's own.

    An algorithm that has no warm-up for its critic would soon lose the clone, so only its own `VAC` takes the weights.
    """
    weights = dict(clone)
    if "log_std" in weights:
        weights["log_std"] = weights["log_std"].clamp(min=_LEAST_LOG_STD)
    if isinstance(model, VAC):
        return weights if has_warm_up else dict(clone)
    if not (has_warm_up and isinstance(model, QAC | DiscreteQAC | DQN)):
        raise UsageError("init_from is a clone, which this model cannot take; fine-tune it with ppo, sac or dqn")
    last = "actor_head." + str(max(int(name.split(".")[1]) for name in weights if name.startswith("actor_head.")))
    weight, bias = weights[f"{last}.weight"], weights[f"{last}.bias"]
    if isinstance(model, DQN):
        if model.settings.num_quantiles:
            raise UsageError("A clone's weights cannot start quantiles; remove policy.model.num_quantiles")
        weights |= {f"{last}.weight": CLONE_TEMPERATURE * weight, f"{last}.bias": CLONE_TEMPERATURE * bias}
        return _renamed(weights, model, {"encoder.": "encoder.", "action_head.": "actor_head."})
    if isinstance(model, DiscreteQAC):
        return _renamed(weights, model, {"actor.0.": "encoder.", "actor.1.": "actor_head.", _CRITIC: "encoder."})
    if not model.settings.mean_is_action:
        raise UsageError("To start from a clone, set policy.model.mean_is_action to true")
    weights[f"{last}.weight"] = torch.cat([weight, torch.zeros_like(weight)])
    weights[f"{last}.bias"] = torch.cat([bias, torch.full_like(bias, _LEAST_LOG_STD)])
    return _renamed(weights, model, {"actor.encoder.": "encoder.", "actor.head.": "actor_head.", _CRITIC: "encoder."})


def _renamed(clone: Mapping[str, Tensor], model: nn.Module, sources: dict[str, str]) -> dict[str, Tensor]:
    """`sources` has the clone's prefix for each of the model's."""
    weights = model.state_dict()
    for ours, theirs in sources.items():
        weights |= {name: clone[theirs + name.removeprefix(ours)] for name in weights if name.startswith(ours)}
    return weights
