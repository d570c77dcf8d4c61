"""Defaults that have changed since a run was stored. A resumed run keeps the ones that it began with."""

import os
from pathlib import Path
from typing import Any

from rlpipe.config.loading import load_config
from rlpipe.config.paths import assign, has, lookup

RESUME_VARIABLE = "RLPIPE_RESUME"
AUTO = "auto"
"""A value of RLPIPE_RESUME: resume the folder that `exp_name` names, if it holds a run."""

_ADDED = (
    "env.channel_axis",
    "env.mask_method",
    "env.allow_running_statistics",
    "policy.learn.kl_guard",
    "policy.compile",
    "policy.storage",
)
"""The keys whose default is not what runs of version 0.1 did."""

_UNUSED_IN_0_1: dict[str, Any] = {"policy.learn.optimizer": "adam", "policy.device": None, "policy.precision": "fp32"}
"""Keys that version 0.1 ignored, each with the value that reproduces its behaviour."""
_UNUSED_IN_0_1 |= {"policy.storage": "host", "async_mode": False, "trackers": []}
_UNUSED_IN_0_1 |= {"policy.dataset": None, "policy.her": False, "policy.collect.whole_episodes": False}
_UNUSED_IN_0_1 |= {"policy.rnd_exploration.weight": 0}
"""Keys that its configs could hold to no effect, with the value that does what it did."""


def stored_config(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`. If version 0.1 wrote it, keys are added that say how that version behaved."""
    config: dict[str, Any] = load_config(path)
    if not has(config, "env.channel_axis"):
        earlier = {"env.channel_axis": "shorter", "env.mask_method": False, **_UNUSED_IN_0_1}
        earlier["env.allow_running_statistics"] = True
        is_ppo = has(config, "policy.learn.clip_schedule") and not has(config, "policy.learn.kl_guard")
        config = load_config(config, earlier | ({"policy.learn.kl_guard": None} if is_ppo else {}))
    return config


def keep_stored_defaults(config: dict[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
    """Fill in changed defaults from the stored run in `folder`, or else the run that RLPIPE_RESUME names."""
    folder = folder or os.environ.get(RESUME_VARIABLE)
    if not folder:
        return
    path = Path(str(config.get("exp_name", "run")) if folder == AUTO else folder).expanduser() / "config.yaml"
    if path.is_file() and path.stat().st_size:
        stored, written = stored_config(path), load_config(path)
        for key in _ADDED:
            if has(stored, key) and not has(config, key):
                assign(config, key, lookup(stored, key))
        for key in _UNUSED_IN_0_1:
            is_ignored = has(stored, key) and lookup(stored, key) != lookup(written, key)
            if is_ignored and has(config, key) and lookup(config, key) == lookup(written, key):
                assign(config, key, lookup(stored, key))
