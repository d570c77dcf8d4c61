"""Defaults that have changed since a run was stored. A resumed run keeps the ones that it began with."""

import os
from pathlib import Path
from typing import Any

from rlpipe.config.loading import load_config
from rlpipe.config.paths import assign, has, lookup

RESUME_VARIABLE = "RLPIPE_RESUME"
AUTO = "auto"
"""In place of a folder to resume: the one that `exp_name` names, if a run has begun there."""

_IN_VERSION_0_1 = {"env.channel_axis": "shorter", "env.compat_0_1": True}
"""How runs behaved before their configs had these keys."""
_DEFAULT_CHANGED = ("policy.learn.target_kl",)
"""Keys that every stored config of an algorithm that has them states."""


def keep_stored_defaults(config: dict[str, Any], folder: str | os.PathLike[str] | None = None) -> None:
    """Fill in those that `config` leaves out, from the run in `folder` or else the one that RLPIPE_RESUME names."""
    folder = folder or os.environ.get(RESUME_VARIABLE)
    if not folder:
        return
    path = Path(str(config.get("exp_name", "run")) if folder == AUTO else folder).expanduser() / "config.yaml"
    if path.is_file() and path.stat().st_size:
        stored = load_config(path)
        stated = {key: lookup(stored, key) for key in (*_IN_VERSION_0_1, *_DEFAULT_CHANGED) if has(stored, key)}
        for key, value in (_IN_VERSION_0_1 | stated).items():
            if not has(config, key):
                assign(config, key, value)
