"""Reinforcement learning as a list of middleware."""

import os

import lazy_loader

# By default torch's idle threads spin 30 times as long, which starves other runs.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # torch alone takes over a second
