"""What the nodes of a job must agree on, so that one can learn from another's experience."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from rlpipe.framework.session.setup import Setup
from rlpipe.policy.base import algorithm_name
from rlpipe.utils.plain import as_data, flattened
from rlpipe.utils.secrets import redacted
from rlpipe.utils.settings import Rule

_UNSET = "not set"


def build_of(setup: Setup, models: list[nn.Module]) -> dict[str, Any]:
    """What two nodes must agree on for one to use the other's experience."""
    tensors = [(name, list(tensor.shape)) for model in models for name, tensor in model.state_dict().items()]
    build: dict[str, Any] = {"the model's checksum of shapes": zlib.crc32(repr(tensors).encode())}
    for policy in setup.policies[:1]:
        build |= {
            "policy.type": algorithm_name(type(policy)),
            "policy.collect.n_sample": policy.settings.collect.n_sample,
        }
        build["policy.model.activation"] = policy.settings.model.activation
    if env := setup.description:
        build |= {"the env": env.env_id, "the spaces": f"{env.observation_space} to {env.action_space}"}
        build["the shape of an encoded observation"] = str(env.observations.shape)
    return build


def shared_settings(setup: Setup) -> dict[str, str]:
    """The settings under `env` and `policy` by dotted key, less the local ones and `policy.learn`."""
    if not setup.has_config:
        return {}
    sections = {"env": setup.cfg.env, "policy": setup.cfg.policy}
    return {
        key: re.sub(r" at 0x\w+", "", repr(value))  # a user's object has another address in each process
        for key, value in flattened(redacted(as_data(sections))).items()
        if not (setup.cfg.has_rule(key, Rule.LOCAL) or key.startswith("policy.learn."))
    }


def describe_differences(learners: dict[str, str], others: dict[str, str], allowed: Iterable[str]) -> str | None:
    """Describe the settings that differ, apart from the `allowed` keys and sections. Return None if none do."""
    if not (learners and others):  # a node whose middleware have no config
        return None
    lines = []
    for key in learners | others:
        ours, theirs = learners.get(key, _UNSET), others.get(key, _UNSET)
        if ours != theirs and not any(f"{key}.".startswith(f"{section}.") for section in allowed):
            lines.append(f"\n  {key} is {ours} on the learner, but {theirs} on the other")
    if not lines:
        return None
    remedy = "give both the same config, or list the keys in the learner's nodes_may_differ"
    return f"the settings differ; {remedy}:{''.join(lines)}"
