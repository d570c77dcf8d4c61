"""RL formulas as pure functions. The return estimators take NumPy arrays or tensors; the rest take tensors."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # env workers need no torch
