"""Reinforcement learning as a list of middleware."""

import os
from typing import TYPE_CHECKING

from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.recipes import resume, train
    from rlpipe.tools.check import check_env
    from rlpipe.tools.collect import collect
    from rlpipe.tools.evaluate import evaluate
    from rlpipe.tools.report.files import report
    from rlpipe.tools.sweep.experiment import sweep
    from rlpipe.tools.trained import load_policy

# By default torch's idle threads spin 30 times as long, which starves other runs.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__version__ = "0.2.0"
__all__ = [
    "RunError",
    "UsageError",
    "check_env",
    "collect",
    "evaluate",
    "load_policy",
    "report",
    "resume",
    "sweep",
    "train",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "rlpipe.recipes": ["resume", "train"],
        "rlpipe.tools.check": ["check_env"],
        "rlpipe.tools.collect": ["collect"],
        "rlpipe.tools.evaluate": ["evaluate"],
        "rlpipe.tools.report.files": ["report"],
        "rlpipe.tools.sweep.experiment": ["sweep"],
        "rlpipe.tools.trained": ["load_policy"],
    },
)
