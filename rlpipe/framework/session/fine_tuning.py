"""Starting a new run from another run's weights: `policy.init_from`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymnasium.spaces import Box

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.stored import description_from_json
from rlpipe.model.clones import clone_architecture, weights_from_clone
from rlpipe.model.widening import find_gained
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import PolicySettings
from rlpipe.run.weights import describe, is_clone, load_weights, weights_file
from rlpipe.utils.errors import UsageError
from rlpipe.utils.secrets import redacted
from rlpipe.utils.settings import Rule

log = logging.getLogger(__name__)


def architecture(header: Mapping[str, Any], schema: type[PolicySettings]) -> dict[str, Any]:
    """The keys of `policy.model` that a network must share with these weights. Of a user's own model, none."""
    model = {} if header["custom_model"] else header["policy"]["model"]
    free = {*schema.keys_with(Rule.FROM_ENV), *schema.keys_with(Rule.INITIAL_VALUE)}
    model = {key: value for key, value in model.items() if f"model.{key}" not in free}
    return clone_architecture(model, schema.model_fields["model"].annotation) if model and is_clone(header) else model


def start_from(source: str, policy: Policy[Any], env: EnvDescription | None) -> None:
    weights, header = load_weights(path := weights_file(source))
    gained = None
    if env and header["env"]:
        before = description_from_json(header["env"])
        if gained := find_gained(before, env):
            log.info("%s has more observations than init_from had. They count for nothing until learned", env.name)
            before = replace(before, observation_space=env.observation_space)
            before.set_frame_stack(env.frame_stack)
        _check_spaces(source, before, env)
    ours = redacted(architecture(describe(policy, env), policy.Settings))
    for key, value in redacted(architecture(header, policy.Settings)).items():
        if ours.get(key, value) != value:
            raise UsageError(f"policy.model.{key} is {ours[key]}, but the weights in init_from have {value}; use that")
    if is_clone(header) and not header["custom_model"]:
        weights = weights_from_clone(weights, policy.model, "critic_warmup" in type(policy.settings.learn).model_fields)
    try:
        policy.start_from(gained.widened(weights, policy.model) if gained else weights)
    except RuntimeError as error:
        raise UsageError(
            f"The model is not built like the one in init_from, {path}, which {header['algorithm']} trained; "
            f"go on with that algorithm, or clone its policy with dagger. {' '.join(str(error).split()):.300}"
        ) from None
    policy.observation_statistics.fix()
    unit = header["reward_unit"] if header["policy"]["reward_norm"] else 1.0
    if unit and policy.settings.reward_norm:
        policy.reward_scale.fix(unit)
    if not header["train_iter"] and not header["policy"].get("init_from"):
        log.warning("%s has untrained weights; for the run's newest, name its ckpt/last.safetensors", path)
    log.info("Starting from the weights in %s", path)


def _check_spaces(source: str, before: EnvDescription, env: EnvDescription) -> None:
    """The spaces must be the same, except for action bounds that were only inferred from a dataset."""
    old, new = before.action_space, env.action_space
    if before.is_inferred and isinstance(old, Box) and isinstance(new, Box) and old.shape == new.shape and old != new:
        log.warning("The actions of init_from span its data's range, %s, and are now scaled to %s", old, new)
        before.action_space = new
    before.check_same_spaces(env, f"The policy in init_from, {source},", env.name)
