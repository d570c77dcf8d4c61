"""Starting a new run from another run's weights: `policy.init_from`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.stored import description_from_json
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import PolicySettings
from rlpipe.run.folder import Run
from rlpipe.run.weights import describe, load_weights
from rlpipe.utils.errors import UsageError
from rlpipe.utils.secrets import redacted
from rlpipe.utils.settings import Rule

log = logging.getLogger(__name__)


def weights_file(source: str) -> Path:
    """Return the weights file for a path, which may be a file or a run folder."""
    path = Path(source).expanduser()
    try:
        return path if path.is_file() else Run.open(path).weights_path()
    except UsageError as error:
        raise UsageError(f"init_from takes a run or a weights file, but {error}") from None


def architecture(header: Mapping[str, Any], schema: type[PolicySettings]) -> dict[str, Any]:
    """The keys of `policy.model` that a network must share with these weights. Of a user's own model, none."""
    model = {} if header["custom_model"] else header["policy"]["model"]
    free = {*schema.keys_with(Rule.FROM_ENV), *schema.keys_with(Rule.INITIAL_VALUE)}
    return {key: value for key, value in model.items() if f"model.{key}" not in free}


def start_from(source: str, policy: Policy[Any], env: EnvDescription | None) -> None:
    weights, header = load_weights(path := weights_file(source))
    if env and header["env"]:
        _check_spaces(source, description_from_json(header["env"]), env)
    ours = redacted(architecture(describe(policy, env), policy.Settings))
    for key, value in redacted(architecture(header, policy.Settings)).items():
        if ours.get(key, value) != value:
            raise UsageError(f"policy.model.{key} is {ours[key]}, but the weights in init_from have {value}; use that")
    try:
        policy.start_from(weights)
    except RuntimeError as error:
        raise UsageError(
            f"The model is not built like the one in init_from, {path}, which {header['algorithm']} trained: {error}"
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
