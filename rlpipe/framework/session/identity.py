"""Fingerprint the parts of a run that its config cannot hold, so that a report can tell experiments apart."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rlpipe.data.datasets.naming import ARRAYS
from rlpipe.envs.callables import FactoryId, is_importable
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.settings import EnvSettings, evaluation_env
from rlpipe.framework.core import TaskCore, unnested
from rlpipe.framework.session.setup import Setup
from rlpipe.framework.stage import Stage
from rlpipe.policy.base import Policy
from rlpipe.run.fingerprints import BUNDLED, ENVS, MODEL, Fingerprints
from rlpipe.run.origin import TrainCall
from rlpipe.utils import imports
from rlpipe.utils.fingerprint import fingerprint, is_bundled
from rlpipe.utils.settings import Rule, Settings

_ACCOUNTED_FOR = TaskCore, Stage, Policy, EnvManager
"""What a middleware may hold, but the config or another fingerprint describes."""


def identify(task: TaskCore, setup: Setup, call: TrainCall | None) -> Fingerprints:
    """Fingerprint the arguments of `rlpipe.train` that no file holds, or without a `call`, all of a script's parts."""
    cfg, stages = setup.cfg, list(unnested(task.stages))
    values = dict(_values(cfg))
    sections = [value for value in values.values() if isinstance(value, Settings)]
    known = [cfg, *sections]
    models = [policy.model for policy in setup.policies]
    of = partial(fingerprint, known=known, opaque=_ACCOUNTED_FOR, run_name=Path(cfg.exp_name).name)

    settings = {key: of(found) for key, value in values.items() if (found := _unnamed(value)) is not None}
    if models and (call is None or call.custom_model):
        settings[MODEL] = " + ".join(map(of, models))
    if call is None and (factories := [each for envs in setup.managers for each in _own_factories(envs, cfg.env)]):
        settings[ENVS] = " + ".join(dict.fromkeys(map(of, factories)))
    pipeline = []
    if call is None or "middleware" in call.needs:
        for stage in stages:
            prefix = BUNDLED if is_bundled(stage.middleware) else ""
            pipeline.append(prefix + of(stage.middleware, known=[*known, *models]))
    return Fingerprints(settings, pipeline)


def _values(section: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each section and setting, by dotted key."""
    for name, value in section.items():
        yield prefix + name, value
        if isinstance(value, Settings):
            yield from _values(value, f"{prefix}{name}.")


def _unnamed(value: object) -> object | None:
    """The object behind a setting whose text does not identify it, as `<lambda>` and `__main__:Env` do not."""
    if isinstance(value, FactoryId):
        return None if is_importable(value) else value.factory
    if not isinstance(value, str):
        return None
    if value == ARRAYS:
        return getattr(value, "columns", None)
    return imports.named.get(value) if value.startswith("__main__:") or "<" in value else None


def _own_factories(envs: EnvManager, section: EnvSettings) -> list[object]:
    """The functions that make a manager's envs, except those that `make_manager` gives for the run's own config."""
    factories = vars(envs).get("_factories") or [vars(envs).get("_env_fn")]
    return [each for each in {id(each): each for each in factories}.values() if each and not _follows(each, section)]


def _follows(factory: object, section: EnvSettings) -> bool:
    if not (isinstance(factory, partial) and is_bundled(factory) and factory.args):
        return False
    used = factory.args[0]
    keys = [key for key in EnvSettings.keys_with(Rule.TASK) if key != "eval_env_id"]
    return isinstance(used, EnvSettings) and any(
        all(repr(used[key]) == repr(each[key]) for key in keys) for each in (section, evaluation_env(section))
    )
