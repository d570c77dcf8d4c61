"""Which settings differ when a run is resumed, and which of them cannot."""

from collections.abc import Iterable
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.config.stored import last_config
from rlpipe.envs.callables import is_importable
from rlpipe.run.folder import Run
from rlpipe.utils.errors import UsageError
from rlpipe.utils.plain import as_data, flattened
from rlpipe.utils.settings import Rule, is_under

Changes = dict[str, tuple[Any, Any]]


def differences(run: Run, cfg: Config) -> Changes:
    """Each key in which `cfg` differs from what `run` last ran with, with its old and new value."""
    if not (stored := last_config(run)):
        return {}
    after = flattened(as_data(cfg))
    not_default = flattened(as_data(cfg.model_dump(exclude_defaults=True)))
    defaults = {key: value for key, value in after.items() if key not in not_default}
    before = defaults | flattened(stored)  # a key that the algorithm has gained since then is no change
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def changes_since(run: Run, cfg: Config, fixed: Iterable[str] = ()) -> Changes:
    """Return the `differences`. One in a key that has `Rule.FIXED`, or is in `fixed`, raises `UsageError`."""
    changes = differences(run, cfg)
    for key, (old, new) in changes.items():
        if key == "env.env_id" and not (old and new and is_importable(old) and is_importable(new)):
            continue  # such a name tells nothing about the env
        if cfg.has_rule(key, Rule.FROM_ENV) and None in (old, new):
            continue
        if cfg.has_rule(key, Rule.FIXED) or is_under(key, fixed):
            raise UsageError(f"{run.path} has {key} {old}, and cannot go on with {new}; start a new run")
    changes.pop("exp_name", None)
    return changes


def task_of(cfg: Config, changes: Changes | None = None) -> dict[str, Any]:
    """The settings that decide what an evaluation measures. With `changes`, they are as they were before those.

    Keys that are fixed for a run are left out, since this is only compared within one.
    """
    flat = flattened(as_data(cfg)) | {key: old for key, (old, _) in (changes or {}).items()}
    task = {
        key: value
        for key, value in flat.items()
        if value is not None and cfg.has_rule(key, Rule.TASK) and not cfg.has_rule(key, Rule.FIXED)
    }
    task["evaluated"] = bool(flat["policy.eval.evaluator.eval_freq"] or flat["policy.eval.evaluator.eval_every_steps"])
    return task
