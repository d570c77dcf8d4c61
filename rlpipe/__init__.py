"""Reinforcement learning as a list of middleware."""

import os
from typing import Any

import lazy_loader

from rlpipe.utils import resuming

# By default torch's idle threads spin 30 times as long, which starves other runs.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _keep_stored_settings(config: dict[str, Any], folder: str) -> None:
    from rlpipe.run.config import keep_stored_settings  # it imports torch

    keep_stored_settings(config, folder)


resuming.keep_stored_settings = _keep_stored_settings

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # torch alone takes over a second
