"""Which settings differ when a run is resumed, and which of them cannot."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlpipe.config.dump import flattened
from rlpipe.envs.callables import is_importable
from rlpipe.run.config import last_config
from rlpipe.run.folder import Run
from rlpipe.utils.errors import UsageError

Changes = dict[str, tuple[Any, Any]]

UNNAMED = "unnamed_env"
"""Marks an env that was passed as a callable, so that changes to it cannot be detected."""

_FIXED = (
    "seed",
    "policy.type",
    "policy.model",
    "policy.rnd_exploration.hidden_size_list",
    "policy.learn.optimizer",
    "env.env_id",
    "env.channel_axis",
    "env.obs_keys",
    "env.mask_method",
)
_FOUND_LATER = ("env.env_id", *(f"policy.model.{key}" for key in ("obs_shape", "action_shape", "action_space")))
"""Null in the config of a script that makes its own envs."""
_TASK = ("kwargs", "wrappers", "frame_stack", "noop_max", "auto_fire", "max_evaluator_steps", "eval_env_id")


def changes_since(run: Run, config: Mapping[str, Any], fixed: Iterable[str] = ()) -> Changes:
    """Each changed key with its old and new value. A change to one that is fixed is refused."""
    before, after = flattened(last_config(run)), flattened(config)
    keys = before | after if before else {}  # it may have been killed as it was being made
    changes = {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}
    for key, (old, new) in changes.items():
        if key == "env.env_id" and not (is_importable(old) and is_importable(new)):
            continue  # such a name tells nothing about the env
        if _is_under(key, (*_FIXED, *fixed)) and not (key in _FOUND_LATER and None in (old, new)):
            raise UsageError(f"{run.path} has {key} {old}, and cannot go on with {new}; start a new run")
    changes.pop("exp_name", None)
    return changes


def task_of(config: Mapping[str, Any], changes: Changes | None = None) -> dict[str, Any]:
    """The settings that decide what an evaluation measures; with `changes`, as they were before those."""
    flat = flattened(config) | {key: old for key, (old, _) in (changes or {}).items()}
    task = {key: x for key, x in flat.items() if x is not None and _is_under(key, [f"env.{name}" for name in _TASK])}
    if not is_importable(flat.get("env.eval_env_id") or flat.get("env.env_id")):
        task[UNNAMED] = True
    by_updates, by_steps = (flat.get(f"policy.eval.evaluator.{key}") for key in ("eval_freq", "eval_every_steps"))
    return task | {"evaluated": by_updates != 0 or bool(by_steps)}


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
