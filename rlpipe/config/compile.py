"""Validate a user's config, and fill in its defaults."""

import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from easydict import EasyDict
from torch import nn

from rlpipe.config.dataset import follow_dataset
from rlpipe.config.ding.files import translate_load_path, translate_policy
from rlpipe.config.ding.meanings import RND_KEYS, follow_meanings
from rlpipe.config.keys import review_keys
from rlpipe.config.loading import name_the_file, plain_copy
from rlpipe.config.paths import lookup
from rlpipe.config.retired import successor
from rlpipe.config.schema import TOP_LEVEL_KEYS, schema_for
from rlpipe.config.stored import keep_stored_defaults
from rlpipe.envs.factory import trial_env
from rlpipe.envs.settings import EnvSettings, evaluation_env
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.checks import check_action_space
from rlpipe.policy.registry import algorithm
from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import as_name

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
    if create_cfg:
        translate_policy(config, plain_copy(create_cfg))
    if seed is not None:
        config["seed"] = seed
    keep_stored_defaults(config)
    try:
        follow_meanings(config)
        return EasyDict(_validated(config).model_dump())
    except UsageError as error:
        raise UsageError(name_the_file(cfg, str(error))) from error.__cause__


def is_compiled(cfg: object) -> bool:
    """Whether `cfg` looks like what `compile_config` returns, rather than a raw config or one of its sections."""
    return isinstance(cfg, EasyDict) and cfg.keys() >= TOP_LEVEL_KEYS


def _validated(config: dict[str, Any]) -> Any:
    recorded = follow_dataset(config, policy := _algorithm(config))
    if policy.discrete_form and _action_kind(config, recorded) in algorithm(policy.discrete_form).action_kinds:
        config["policy"]["type"] = policy.discrete_form
        policy = _algorithm(config)
    name = as_name(config["policy"]["type"])
    config["policy"]["type"] = name.strip() if ":" in name else policy.names[0]
    if isinstance(lookup(config, "policy.model.encoder"), nn.Module):
        raise UsageError(
            "policy.model.encoder is an instance, which a config cannot hold; give its class, "
            "or build the model yourself, as in VAC(**cfg.policy.model, encoder=instance)"
        )
    translate_load_path(config)
    schema = schema_for(policy.Settings)
    findings = review_keys(config, schema)
    try:
        settings: Any = schema.parse(config)
    except UsageError as error:
        findings.errors.append(str(error))
    if findings.errors:
        raise UsageError("\n".join(findings.errors))
    if "reward_model" in findings.unused and settings.policy.rnd_exploration.weight:
        findings.unused.remove("reward_model")
        findings.unused += [f"reward_model.{key}" for key in config["reward_model"] if key not in RND_KEYS]
    if findings.unused:
        log.warning("rlpipe does not use these settings: %s", ", ".join(findings.unused))

    _replace_retired_env(settings)
    _complete_model(settings, policy, recorded)
    return settings


def _action_kind(config: dict[str, Any], recorded: EnvDescription | None) -> str | None:
    if recorded or (env_id := EnvSettings.parse(config.get("env"), "env").env_id) is None:
        return recorded.actions.kind if recorded else None
    with trial_env({**config["env"], "env_id": successor(env_id) or env_id}) as env:
        return env.actions.kind


def _algorithm(config: dict[str, Any]) -> type[Policy[Any]]:
    if not isinstance(config.get("policy") or {}, dict):
        raise UsageError(f"policy is {config['policy']!r}, but it should be a section of keys and values")
    name = lookup(config, "policy.type")
    if name is None:  # the cause may be a typo in that key, or in its indentation
        slips = review_keys(config, schema_for(PolicySettings)).errors
        if causes := [slip for slip in slips if re.search(r"mean policy\?|\bpolicy\.type\b", slip)]:
            raise UsageError("\n".join(causes))
    return algorithm(as_name(name))


def _replace_retired_env(settings: Any) -> None:
    if new := successor(old := settings.env.env_id or ""):
        log.warning("Gymnasium has retired %s, so this run uses %s, whose observations and scores may differ", old, new)
        settings.env.env_id, settings.policy.model.obs_shape = new, None


def _complete_model(settings: Any, policy: type[Policy[Any]], recorded: EnvDescription | None) -> None:
    model = settings.policy.model
    if "action_space" in type(model).model_fields and model.action_space is None:
        model.action_space = getattr(settings.policy, "action_space", None)  # where DI-engine has it too
    if recorded or settings.env.env_id is not None:
        with nullcontext(recorded) if recorded else trial_env(settings.env) as env:
            check_action_space(policy, env)
            model.check_env(env)
            for key, value in model.implied_by(env).items():
                setattr(model, key, value)
            if settings.env.eval_env_id is not None:
                with trial_env(evaluation_env(settings.env)) as held_out:
                    env.check_same_spaces(held_out, "A policy for the env", f"eval_env, {settings.env.eval_env_id},")
