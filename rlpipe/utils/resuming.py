"""How a script is told to resume a run, and how `compile_config` gets that run's settings."""

from collections.abc import Callable
from typing import Any

RESUME_VARIABLE = "RLPIPE_RESUME"
AUTO = "auto"
"""A value of RLPIPE_RESUME: resume the folder that `exp_name` names, if it holds a run."""

keep_stored_settings: Callable[[dict[str, Any], str], None]
"""Set by `rlpipe/__init__.py` to the function of `rlpipe.run.config`, which `rlpipe.config` is below.

A script builds its policy from what `compile_config` returns, so no later step could supply those settings.
"""
