"""Infer the env, or the observation and action spaces, from a config's dataset."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rlpipe.data.datasets.base import Dataset
from rlpipe.data.datasets.naming import dataset_name, open_dataset
from rlpipe.envs.factory import trial_env
from rlpipe.envs.recorded.origin import describe_dataset, recorded_env
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.utils.dotted import assign, has, lookup
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


def follow_dataset(config: dict[str, Any], kind: type[Policy[Any]]) -> EnvDescription | None:
    """Fill in the env that `policy.dataset` was recorded in. If there is no env, return the dataset's own spaces."""
    name = lookup(config, "policy.dataset")
    if name is None or not issubclass(kind.Settings, OffPolicySettings):
        return None
    config["policy"]["dataset"] = dataset_name(name)
    config["policy"].setdefault("random_collect_size", 0)
    settings = EnvSettings.parse(config.get("env"), "env")
    if settings.env_id is None and settings.eval_env_id is not None and not kind.Settings.collects:
        config["env"]["env_id"] = settings.env_id = settings.eval_env_id  # it is the only env that the run makes
    given = config.get("env") or {}
    if settings.env_id is not None:
        with suppress(UsageError):  # only a learner needs the dataset, and its loader says what is wrong
            dataset = open_dataset(config["policy"]["dataset"])
            if _was_recorded_in(dataset, settings.env_id):
                config["env"] = _merged(recorded_env(dataset), given)
        return None
    dataset = open_dataset(config["policy"]["dataset"])
    if dataset.env and not has(config, "env.env_id") and _has_usable_env(dataset, given):
        assign(config, "env", _merged(recorded_env(dataset), given))
        return None
    found = describe_dataset(dataset, settings)
    if not kind.Settings.collects:
        log.info(
            "There is no env, so evaluation is skipped; --env names one. The data has observations in %s and "
            "actions in %s",
            found.observation_space,
            found.action_space,
        )
    return found


def _was_recorded_in(dataset: Dataset, env_id: str) -> bool:
    """Whether the dataset names this env. Either id may have a `module:` in front."""
    return bool(dataset.env) and str(lookup(dataset.env, "env_id")).split(":")[-1] == env_id.split(":")[-1]


def _has_usable_env(dataset: Dataset, given: Mapping[str, Any]) -> bool:
    """Whether the recorded env works, with the user's settings or without. Bad settings are reported later."""
    for changes in (given, {}):
        try:
            with trial_env(_merged(recorded_env(dataset), changes)):
                return True
        except UsageError as error:
            cause = str(error)
    log.warning("The dataset's env, %s, cannot be used: %s", (dataset.env or {}).get("env_id"), cause)
    return False


def _merged(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**recorded, **given, "kwargs": {**recorded.get("kwargs", {}), **(given.get("kwargs") or {})}}
