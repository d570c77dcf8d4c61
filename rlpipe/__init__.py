"""Reinforcement learning as a list of middleware."""

import os
from typing import TYPE_CHECKING

from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.recipes import resume, train
    from rlpipe.tools.trained import load_policy

if (
    "OMP_WAIT_POLICY" not in os.environ
):  # torch's idle threads spin 30 times as long by default, which starves other runs
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__version__ = "0.1.0"
__all__ = ["RunError", "UsageError", "load_policy", "resume", "train"]
__getattr__ = lazy_exports(__name__, {"rlpipe.recipes": ["resume", "train"], "rlpipe.tools.trained": ["load_policy"]})
