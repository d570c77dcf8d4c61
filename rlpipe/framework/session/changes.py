"""Which settings differ when a run is resumed, and which of them cannot."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from rlpipe.config.dump import flattened
from rlpipe.config.stored import stored_config
from rlpipe.envs.callables import is_importable
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin
from rlpipe.run.weights import load_weights
from rlpipe.utils.errors import UsageError

Changes = dict[str, tuple[Any, Any]]

UNNAMED = "unnamed_env"
"""Marks an env that was passed as a callable, so that changes to it cannot be detected."""

_OPTIMIZER = "policy.learn.optimizer"
_FIXED = (
    "seed",
    "policy.type",
    "policy.model",
    "policy.rnd_exploration.hidden_size_list",
    _OPTIMIZER,
    "env.env_id",
    "env.channel_axis",
    "env.obs_keys",
    "env.mask_method",
)
_FOUND_LATER = ("env.env_id", *(f"policy.model.{key}" for key in ("obs_shape", "action_shape", "action_space")))
"""Null in the config of a script that makes its own envs."""
_OPTIONAL = (
    *("env.kwargs", "env.info_keys", "policy.learn.optimizer_kwargs"),
    *(f"policy.model.{key}" for key in ("encoder", "encoder_kwargs", "value_scale")),
)
"""Keys that a config may lack. Any other that the stored one lacks is newer than the run, and no change."""
_TASK = ("kwargs", "wrappers", "frame_stack", "noop_max", "auto_fire", "max_evaluator_steps", "eval_env_id")


def changes_since(run: Run, config: Mapping[str, Any], fixed: Iterable[str] = ()) -> Changes:
    """Each changed key with its old and new value. A change to one that is fixed is refused."""
    before, after = _as_last_run(run), flattened(config)
    keys = [key for key in before | after if (key in before and key in after) or _is_under(key, _OPTIONAL)]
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


def _as_last_run(run: Run) -> dict[str, Any]:
    """The settings that the run last had. `config.yaml` may have been edited since."""
    with suppress(UsageError):
        if config := Origin.read(run).config:
            return flattened(config)
    if not (run.config_path.is_file() and run.config_path.stat().st_size):  # it was killed as it was being made
        return {}
    settings = flattened(stored_config(run.config_path))
    with suppress(UsageError):  # version 0.1 kept no second copy of the config, but its weights have much of it
        header, recipe = load_weights(run.weights_path("last"))[1], Origin.read(run).recipe
        if recipe and not recipe["custom_model"]:  # so the config alone decided what the header says
            trained_with = flattened({"policy": header["policy"]})
            settings |= {key: trained_with[key] for key in trained_with.keys() & settings.keys() - {_OPTIMIZER}}
            trained_on, named = header["env"]["env_id"], str(settings["env.env_id"]).rpartition(":")[2]
            if trained_on and named not in (trained_on, trained_on.rpartition("-v")[0]):
                settings["env.env_id"] = trained_on
    return settings


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
