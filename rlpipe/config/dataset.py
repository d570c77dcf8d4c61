"""Infer the env, or the observation and action spaces, from a config's dataset."""

import inspect
import logging
import re
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from gymnasium.envs.registration import load_env_creator

from rlpipe.config.trust import Untrusted, is_installed, refuse_code
from rlpipe.data.datasets.base import Dataset, listed
from rlpipe.data.datasets.naming import dataset_name, is_minari_id, open_dataset
from rlpipe.envs.factory import make_env, trial_env
from rlpipe.envs.recorded.origin import describe_dataset
from rlpipe.envs.settings import EnvSettings
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.policy.base import Policy
from rlpipe.policy.registry import algorithm
from rlpipe.policy.settings import DatasetSettings
from rlpipe.utils.dotted import assign, has, lookup
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.seal import is_sealed
from rlpipe.utils.secrets import refuse_redacted
from rlpipe.utils.settings import Rule, folded

log = logging.getLogger(__name__)

Wrappers = list[dict[str, Any]]


def follow_dataset(config: dict[str, Any], kind: type[Policy[Any]], trust: bool) -> EnvDescription | None:
    """Fill in the env that `policy.dataset` was recorded in. If there is no env, return the dataset's own spaces."""
    name = lookup(config, "policy.dataset")
    if name is None or not issubclass(kind.Settings, DatasetSettings):
        return None
    config["policy"]["dataset"] = dataset_name(name)
    if "random_collect_size" in kind.Settings.model_fields:
        config["policy"].setdefault("random_collect_size", 0)
    settings = EnvSettings.parse(config.get("env"), "env")
    if settings.env_id is None and settings.eval_env_id is not None and not kind.Settings.collects:
        config["env"]["env_id"] = settings.env_id = settings.eval_env_id  # it is the only env that the run makes
    given = config.get("env") or {}
    if settings.env_id is not None:
        _follow_named_env(config, settings.env_id, kind, trust)
        return None
    dataset = _open(config)
    if (stored := next(iter(_envs_of(dataset, kind)), None)) and not has(config, "env.env_id"):
        try:
            recorded = _recorded_env(dataset, stored, given, trust)
        except Untrusted as error:
            if _names_module_to_import(stored):
                raise UsageError(f"{error}. To train with no env, add --set env.env_id=null") from None
            log.warning("The dataset's env cannot be used. %s", error)
        else:
            if _is_usable(recorded, given):
                assign(config, "env", _merged(recorded, given))
                _warn_of_eval_env(dataset, kind, given)
                return None
    found = describe_dataset(dataset, settings, _action_kinds(config, kind))
    if not kind.Settings.collects:
        log.info(
            "There is no env, so evaluation is skipped; --env names one. The data has observations in %s and "
            "actions in %s",
            found.observation_space,
            found.action_space,
        )
    return found


def _action_kinds(config: Mapping[str, Any], kind: type[Policy[Any]]) -> list[str]:
    """The kinds of action that the data may have: the one that the config states, or any that the algorithm takes."""
    if stated := lookup(config, "policy.model.action_space") or lookup(config, "policy.action_space"):
        return [folded(stated)]
    forms = [kind, algorithm(kind.discrete_form)] if kind.discrete_form else [kind]
    return [each for form in forms for each in form.action_kinds]


def _open(config: Mapping[str, Any]) -> Dataset:
    keys = "dataset", "dataset_columns", "dataset_layout"
    policy = DatasetSettings.parse({key: config["policy"][key] for key in keys if key in config["policy"]}, "policy")
    return open_dataset(config["policy"]["dataset"], policy.dataset_columns, policy.dataset_layout)


def _envs_of(dataset: Dataset, kind: type[Policy[Any]]) -> list[Mapping[str, Any]]:
    """The dataset's envs that a run may use, the best first. One that is held out for evaluation never collects."""
    sections = [dataset.env] if kind.Settings.collects else [dataset.eval_env, dataset.env]
    return [section for section in sections if section]


def _follow_named_env(config: dict[str, Any], env_id: str, kind: type[Policy[Any]], trust: bool) -> None:
    """If the dataset names the env that the user has named, take its recorded settings as the defaults."""
    if not is_minari_id(config["policy"]["dataset"]):
        return
    try:
        dataset = _open(config)
    except UsageError:  # only a learner needs the dataset, and its loader says what is wrong
        return
    for stored in _envs_of(dataset, kind):
        if str(lookup(stored, "env_id")).split(":")[-1] == env_id.split(":")[-1]:  # either may begin with `module:`
            given = config["env"]
            config["env"] = _merged(_recorded_env(dataset, stored, given, trust), given)
            _warn_of_eval_env(dataset, kind, given)
            return


def _warn_of_eval_env(dataset: Dataset, kind: type[Policy[Any]], given: Mapping[str, Any]) -> None:
    if kind.Settings.collects and dataset.eval_env and not given.get("eval_env_id"):
        log.warning(
            "This run collects and evaluates in the env that %s was recorded in. To evaluate in the dataset's "
            "evaluation env, set env.eval_env_id to a function that makes it",
            dataset.name,
        )


def _recorded_env(dataset: Dataset, stored: Mapping[str, Any], given: Mapping[str, Any], trust: bool) -> dict[str, Any]:
    """An `env` section that a dataset has `stored`, without what the user's section replaces."""
    source = f"The dataset {dataset.name}"
    section = {key: stored[key] for key in EnvSettings.keys_with(Rule.RECORDED) if key in stored and key not in given}
    if not isinstance(kwargs := stored.get("kwargs") or {}, Mapping):
        raise UsageError(f"{source} has env.kwargs {kwargs!r:.80}, which is not a mapping; record it again")
    section["kwargs"] = {key: value for key, value in kwargs.items() if key not in (given.get("kwargs") or {})}
    if isinstance(env_id := section.get("env_id"), str):
        section["env_id"] = re.sub(r"^ale_py[\w.]*:", "", env_id)  # the id alone has our preprocessing

    def check(part: Mapping[str, Any]) -> None:
        if not (trust or is_sealed(stored)):
            refuse_code({"env": part}, source)
        refuse_redacted(part, "env", f"set it in your config, to make the env of {dataset.name}")

    wrappers = section.pop("wrappers", None) if dataset.lists_all_wrappers else None
    check(section)
    if wrappers is not None:
        section["wrappers"] = _without_own_wrappers(wrappers, _merged(section, given))
        _require_arguments(section, source, is_named="env_id" in given, trust=trust)
        check(section)
    return section


def _without_own_wrappers(wrappers: Wrappers, section: Mapping[str, Any]) -> Wrappers:
    """Leave out the first of a spec's wrappers if the env's entry point or registration applies them by itself."""
    if not wrappers:
        return wrappers
    try:
        with closing(make_env(section)) as env:
            spec = env.env.spec
    except UsageError:  # the env is tried again with its wrappers, and the cause is reported then
        return wrappers
    for own in spec.additional_wrappers if spec else ():
        if wrappers and own.entry_point in wrappers[0]:
            wrappers = wrappers[1:]
    return wrappers


def _require_arguments(section: dict[str, Any], source: str, is_named: bool, trust: bool) -> None:
    """Never rebuild a wrapper whose arguments were not recorded. An env that the user has named goes without it."""
    unrecorded = [name for each in section["wrappers"] for name, arguments in each.items() if arguments is None]
    if not (lost := [name for name in unrecorded if _may_take_arguments(name, trust)]):
        return
    problem = f"{source} was recorded with the wrapper {listed(lost)}, but does not hold its arguments"
    if not is_named:
        raise UsageError(f"{problem}; give the env with --env, and list any wrappers that it needs in env.wrappers")
    log.warning("%s. So the env is used without the dataset's wrappers; env.wrappers can list them", problem)
    section["wrappers"] = []


def _may_take_arguments(wrapper: str, trust: bool) -> bool:
    if not trust and wrapper.partition(":")[0] not in sys.modules:  # importing it would run its code
        return True
    try:
        return len(inspect.signature(load_env_creator(wrapper)).parameters) > 1  # the first is the env
    except (ImportError, AttributeError, TypeError, ValueError):
        return True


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
        except (UsageError, RunError) as error:
            cause = str(error)
    log.warning("The dataset's env, %s, cannot be used: %s", recorded.get("env_id"), cause)
    return False


def _merged(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**recorded, **given, "kwargs": {**recorded.get("kwargs", {}), **(given.get("kwargs") or {})}}
