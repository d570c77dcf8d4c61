"""Compile a config in two steps: check its keys, which opens nothing, and resolve it against its env or dataset."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from rlpipe.config.dataset import follow_dataset
from rlpipe.config.defaults import fill_defaults
from rlpipe.config.ding.files import translate_load_path, translate_policy
from rlpipe.config.ding.keys import RND_NOT_HONOURED
from rlpipe.config.ding.meanings import RND_KEYS, follow_meanings
from rlpipe.config.games import fit_to_game
from rlpipe.config.keys import RAN_WITH, Findings, check_assignment, review_keys
from rlpipe.config.loading import name_the_file, plain_copy
from rlpipe.config.retired import successor
from rlpipe.config.schema import Config, schema_for
from rlpipe.config.stored import keep_stored_settings
from rlpipe.envs.factory import trial_env, with_callable
from rlpipe.envs.settings import EnvSettings, evaluation_env
from rlpipe.envs.simulators import kept
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.checks import check_action_space
from rlpipe.policy.registry import algorithm
from rlpipe.run.resuming import find_resumption
from rlpipe.utils.dotted import lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import keeping_global_generators
from rlpipe.utils.imports import as_name
from rlpipe.utils.spelling import refuse_unknown

log = logging.getLogger(__name__)


def compile_config(
    cfg: Mapping[str, Any],
    create_cfg: Mapping[str, Any] | None = None,
    *,
    seed: int | None = None,
    auto: bool = True,
    save_cfg: bool = False,
    trust: bool = False,
) -> Config:
    """Validate `cfg`, and return it as a new `Config` with every default filled in. Nothing is written.

    Given `env.env_id`, the model's shapes come from that env or are checked against it.
    `create_cfg` is DI-engine's second dictionary, which names the algorithm; `auto` and `save_cfg` are its
    arguments too, and have no effect. With `trust`, any dataset or run that the config names may name any code.
    """
    config = plain_copy(cfg)
    if create_cfg:
        translate_policy(config, plain_copy(create_cfg))
    if seed is not None:
        config["seed"] = seed
    name = str(config.get("exp_name", Config().exp_name))
    if folder := find_resumption(name).resolve(name):
        keep_stored_settings(config, folder, trust)
    try:
        is_ding = follow_meanings(config)
        translate_load_path(config)
        _check(config)
        with keeping_global_generators():  # which a simulator seeds when it is made
            compiled, env = _resolve(config, trust)
        if not is_ding:
            fill_defaults(compiled, config, env)
        if (model := compiled.policy.model).normalize_obs == "auto":
            model.normalize_obs = model.parts_with_units(env)
        if trust:
            compiled.mark_as_trusted()
        return compiled
    except UsageError as error:
        raise UsageError(name_the_file(cfg, str(error))) from error.__cause__


def _check(config: dict[str, Any]) -> None:
    """Raise one error for all bad keys and values, before any env or dataset is opened.

    Whether an algorithm's discrete form applies is not known yet, so the keys of either form are accepted.
    """
    kind = _algorithm(config)
    forms = [config["policy"]["type"]]
    if kind.discrete_form:
        forms.append(kind.discrete_form)
    if isinstance(lookup(config, "policy.model.encoder"), nn.Module):
        raise UsageError(
            "policy.model.encoder is an instance, which a config cannot hold; give its class, "
            "or build the model yourself, as in VAC(**cfg.policy.model, encoder=instance)"
        )
    if errors := min((_parse(config, form)[1].errors for form in forms), key=len):
        raise UsageError("\n".join(errors))


def _resolve(config: dict[str, Any], trust: bool) -> tuple[Config, EnvDescription | None]:
    """Fill in what depends on the dataset and the env: the env's id, the algorithm's form and the model's shapes."""
    kind = _algorithm(config)
    recorded = follow_dataset(config, kind, trust)
    if kind.discrete_form:
        found = recorded or describe_env(config)
        if found and found.actions.kind in algorithm(kind.discrete_form).action_kinds:
            config["policy"]["type"] = kind.discrete_form
            kind = _algorithm(config)
    cfg, findings = _parse(config, config["policy"]["type"])
    if cfg is None:
        raise UsageError("\n".join(findings.errors))
    ran_with = config.get(RAN_WITH, ())
    _warn_of_unused(cfg, findings.unused, ran_with)
    cfg.check_new_keys_with(partial(check_assignment, ran_with))
    _replace_retired_env(cfg)

    _record_costs(cfg)
    model = cfg.policy.model
    if "action_space" in type(model).model_fields and model["action_space"] is None:
        model["action_space"] = cfg.policy.get("action_space")  # DI-engine's configs set it there
    if recorded:
        _fit_to_env(cfg, kind, recorded)
    if recorded or cfg.env.env_id is None:
        return cfg, recorded
    with trial_env(cfg.env) as env:
        fit_to_game(cfg, config, env)
        _fit_to_env(cfg, kind, env)
    _follow_simulator(cfg)
    return cfg, env


def _record_costs(cfg: Config) -> None:
    for key in cfg.policy.get("constraints") or ():
        if (how := cfg.env.info_keys.get(key, "sum")) not in ("sum", "cost"):
            raise UsageError(f"policy.constraints limits the sum of {key}, but env.info_keys has its {how}; use sum")
        cfg.env.info_keys = {**cfg.env.info_keys, key: "cost"}


def _follow_simulator(cfg: Config) -> None:
    found = kept.shared(with_callable(cfg.env))
    if found and cfg.env.collector_env_num != found.simulator.num_envs:
        log.info("%s makes %d envs, so that is env.collector_env_num", cfg.env.env_id, found.simulator.num_envs)
        cfg.env.collector_env_num = found.simulator.num_envs


def _parse(config: dict[str, Any], policy_type: object) -> tuple[Config | None, Findings]:
    """Validate a copy of `config` with that `policy.type`. If the findings have errors, there is no `Config`."""
    config = plain_copy(config)
    name = as_name(policy_type)
    kind = algorithm(name)
    config["policy"]["type"] = name.strip() if ":" in name else kind.names[0]
    findings = review_keys(config, schema_for(kind.Settings))
    try:
        cfg = Config.parse(config)
    except UsageError as error:
        findings.errors.append(str(error))
    return None if findings.errors else cfg, findings


def _algorithm(config: dict[str, Any]) -> type[Policy[Any]]:
    if not isinstance(config.get("policy") or {}, dict):
        raise UsageError(f"policy is {config['policy']!r}, but it should be a section of keys and values")
    name = lookup(config, "policy.type")
    if name is None:  # the cause may be a typo in that key, or in its indentation
        errors = review_keys(config, Config).errors
        if causes := [error for error in errors if re.search(r"mean policy\?|\bpolicy\.type\b", error)]:
            raise UsageError("\n".join(causes))
    return algorithm(as_name(name))


def describe_env(config: Mapping[str, Any]) -> EnvDescription | None:
    """Describe the env that a config names, or its successor if it is retired. Return None if it names none."""
    settings = EnvSettings.parse(config.get("env"), "env")
    if settings.env_id is None:
        return None
    settings.env_id = successor(settings.env_id) or settings.env_id
    with trial_env(settings) as env:
        return env


def _warn_of_unused(cfg: Config, unused: list[str], ran_with: Collection[str]) -> None:
    if "reward_model" in unused and cfg.policy.rnd_exploration.weight:
        unused.remove("reward_model")
        others = [key for key in cfg["reward_model"] if key not in RND_KEYS]
        if "reward_model" not in ran_with:
            refuse_unknown("reward_model", [key for key in others if key not in RND_NOT_HONOURED], sorted(RND_KEYS))
        unused += [f"reward_model.{key}" for key in others]
    if unused:
        log.warning("rlpipe does not use these settings: %s", ", ".join(unused))


def _replace_retired_env(cfg: Config) -> None:
    old = cfg.env.env_id
    if old and (new := successor(old)):
        log.warning("Gymnasium has retired %s, so this run uses %s, whose observations and scores may differ", old, new)
        cfg.env.env_id = new
        cfg.policy.model.obs_shape = None


def _fit_to_env(cfg: Config, kind: type[Policy[Any]], env: EnvDescription) -> None:
    check_action_space(kind, env)
    model = cfg.policy.model
    model.check_env(env)
    model.update(model.implied_by(env))
    if cfg.env.eval_env_id is not None:
        with trial_env(evaluation_env(cfg.env)) as held_out:
            env.check_same_spaces(held_out, "A policy for the env", f"eval_env, {cfg.env.eval_env_id},")
