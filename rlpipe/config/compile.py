"""From a config as the user wrote it to one that is checked and complete."""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from easydict import EasyDict

from rlpipe.config import ding
from rlpipe.config.keys import review_keys
from rlpipe.config.loading import plain_copy
from rlpipe.config.schema import RunSettings, schema_for
from rlpipe.envs.factory import make_env
from rlpipe.policy.base import Policy, algorithm
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


def compile_config(
    cfg: Mapping[str, Any],
    create_cfg: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    auto: bool = True,
    save_cfg: bool = False,
) -> EasyDict:
    """Validate `cfg`, and return a copy with every default filled in. Nothing is written.

    Given `env.env_id`, the model's shapes come from that env or are checked against it.
    `create_cfg` is DI-engine's second dictionary, which names the algorithm; `auto` and `save_cfg` are its
    arguments too, and have no effect.
    """
    config = plain_copy(cfg)
    for section in ("env", "policy"):
        if not isinstance(config.setdefault(section, {}), dict):
            raise UsageError(f"{section} is {config[section]!r}, but it should be a section of keys and values")
    if create_cfg:
        ding.merge_create_config(config, create_cfg)
    if seed is not None:
        config["seed"] = seed
    policy = algorithm(config["policy"].get("type"))
    config["policy"]["type"] = policy.names[0]

    schema = schema_for(policy)
    findings = review_keys(config, schema)
    try:
        settings: Any = schema.parse(config)
    except UsageError as error:
        findings.errors.append(str(error))
    if findings.errors:
        raise UsageError("\n".join(findings.errors))
    if findings.unused:
        log.warning("rlpipe does not use these settings: %s", ", ".join(findings.unused))

    _complete_model(settings, policy)
    return EasyDict(settings.model_dump())


def is_compiled(cfg: object) -> bool:
    """Whether `cfg` looks like what `compile_config` returns, rather than a raw config or one of its sections."""
    return isinstance(cfg, EasyDict) and cfg.keys() >= {"policy", *RunSettings.model_fields}


def _complete_model(settings: Any, policy: type[Policy[Any]]) -> None:
    model = settings.policy.model
    if "action_space" in type(model).model_fields and model.action_space is None:
        model.action_space = getattr(settings.policy, "action_space", None)  # where DI-engine has it too
    if settings.env.env_id is not None:
        with closing(make_env(settings.env.model_dump())) as env:
            policy.check_action_space(env.description)
            model.check_env(env.description)
            for key, value in model.implied_by(env.description).items():
                setattr(model, key, value)
