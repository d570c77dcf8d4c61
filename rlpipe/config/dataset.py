"""Infer the env, or the observation and action spaces, from a config's dataset."""

import logging
import re
import sys
from collections.abc import Mapping
from typing import Any

from rlpipe.config.trust import Untrusted, is_installed, refuse_code
from rlpipe.data.datasets.base import Dataset
from rlpipe.data.datasets.naming import dataset_name, open_dataset
from rlpipe.envs.factory import trial_env
from rlpipe.envs.recorded.origin import describe_dataset
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import OffPolicySettings
from rlpipe.utils.dotted import assign, has, lookup
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seal import is_sealed
from rlpipe.utils.secrets import refuse_redacted
from rlpipe.utils.settings import Rule

log = logging.getLogger(__name__)


def follow_dataset(config: dict[str, Any], kind: type[Policy[Any]], trust: bool) -> EnvDescription | None:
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
        try:
            dataset = open_dataset(config["policy"]["dataset"])
        except UsageError:  # only a learner needs the dataset, and its loader says what is wrong
            return None
        if _was_recorded_in(dataset, settings.env_id):
            config["env"] = _merged(_recorded_env(dataset, given, trust), given)
        return None
    dataset = open_dataset(config["policy"]["dataset"])
    if dataset.env and not has(config, "env.env_id"):
        try:
            recorded = _recorded_env(dataset, given, trust)
        except Untrusted as error:
            if _names_module_to_import(dataset.env):
                raise UsageError(f"{error}. To train with no env, add --set env.env_id=null") from None
            log.warning("The dataset's env cannot be used. %s", error)
        else:
            if _is_usable(recorded, given):
                assign(config, "env", _merged(recorded, given))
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


def _recorded_env(dataset: Dataset, given: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    """The `env` section that a dataset names, without what the user's section replaces."""
    stored, source = dataset.env or {}, f"The dataset {dataset.name}"
    section = {key: stored[key] for key in EnvSettings.keys_with(Rule.RECORDED) if key in stored and key not in given}
    if not isinstance(kwargs := stored.get("kwargs") or {}, Mapping):
        raise UsageError(f"{source} has env.kwargs {kwargs!r:.80}, which is not a mapping; record it again")
    section["kwargs"] = {key: value for key, value in kwargs.items() if key not in (given.get("kwargs") or {})}
    if isinstance(env_id := section.get("env_id"), str):
        section["env_id"] = re.sub(r"^ale_py[\w.]*:", "", env_id)  # the id alone has our preprocessing
    if not (trust or is_sealed(stored)):
        refuse_code({"env": section}, source)
    refuse_redacted(section, "env", f"set it in your config, to make the env of {dataset.name}")
    return section


def _names_module_to_import(section: Mapping[str, Any]) -> bool:
    """Whether trust is all that a recorded env lacks: it names a module that is installed, but not imported."""
    modules = re.findall(r"(\w[\w.]*):\w", f"{section.get('env_id')} {section.get('wrappers')}")
    return any(module not in sys.modules and is_installed(module) for module in modules)


def _is_usable(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether the recorded env works, with the user's settings or without. Bad settings are reported later."""
    for changes in (given, {}):
        try:
            with trial_env(_merged(recorded, changes)):
                return True
        except UsageError as error:
            cause = str(error)
    log.warning("The dataset's env, %s, cannot be used: %s", recorded.get("env_id"), cause)
    return False


def _merged(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**recorded, **given, "kwargs": {**recorded.get("kwargs", {}), **(given.get("kwargs") or {})}}
