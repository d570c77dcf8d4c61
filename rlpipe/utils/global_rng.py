"""The process-wide generators of Python, NumPy and torch, which initial weights and dropout draw from."""

import random

import numpy as np
import torch


def set_pkg_seed(seed: int, use_cuda: bool = True) -> None:
    """Seed the process-wide generators. Call it before building a model.

    Envs, exploration and sampling have streams of their own, derived from the config's `seed`.
    With `use_cuda`, cuDNN keeps to deterministic kernels.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if use_cuda and torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
