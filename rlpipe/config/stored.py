"""Defaults that have changed since a run was stored. A resumed run keeps the ones that it began with."""

import os
from pathlib import Path
from typing import Any

from rlpipe.config.loading import load_config
from rlpipe.config.paths import assign, has, lookup

RESUME_VARIABLE = "RLPIPE_RESUME"
AUTO = "auto"
"""In place of a folder to resume: the one that `exp_name` names, if a run has begun there."""

_ADDED = ("env.channel_axis", "env.compat_0_1", "policy.learn.kl_guard")
"""The keys whose default is not what runs did before their configs had them."""


def stored_config(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`. If version 0.1 wrote it, keys are added that say how that version behaved."""
    config: dict[str, Any] = load_config(path)
    if not has(config, "env.channel_axis"):
        earlier = {"env.channel_axis": "shorter", "env.compat_0_1": True, "policy.learn.optimizer": "adam"}
        is_ppo = has(config, "policy.learn.clip_schedule") and not has(config, "policy.learn.kl_guard")
        config = load_config(config, earlier | ({"policy.learn.kl_guard": None} if is_ppo else {}))
    return config


def keep_stored_defaults(config: dict[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
    """Fill in those that `config` leaves out, from the run in `folder` or else the one that RLPIPE_RESUME names."""
    folder = folder or os.environ.get(RESUME_VARIABLE)
    if not folder:
        return
    path = Path(str(config.get("exp_name", "run")) if folder == AUTO else folder).expanduser() / "config.yaml"
    if path.is_file() and path.stat().st_size:
        stored, optimizer = stored_config(path), "policy.learn.optimizer"
        for key in _ADDED:
            if has(stored, key) and not has(config, key):
                assign(config, key, lookup(stored, key))
        if has(config, optimizer) and lookup(config, optimizer) == lookup(load_config(path), optimizer):
            assign(config, optimizer, lookup(stored, optimizer))  # version 0.1 kept that key, but did not use it
