"""The process-wide generators of Python, NumPy and torch, which initial weights and dropout draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def set_pkg_seed(seed: int, use_cuda: bool = True) -> None:
    """Seed the global random generators of Python, NumPy and torch. Call it before building a model.

    Envs, exploration and sampling have streams of their own, derived from the config's `seed`.
    With `use_cuda`, cuDNN keeps to deterministic kernels.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if use_cuda and torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True


def global_rng_state() -> dict[str, Any]:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    version, words, gauss = random.getstate()
    python = version, np.array(words, np.uint32), gauss
    return {"python": python, "numpy": np.random.get_state(), "torch": torch.get_rng_state(), "cuda": cuda}


def set_global_rng_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Put the generators back as they were, after a block or a function that seeds them or draws from them."""
    state = global_rng_state()
    try:
        yield
    finally:
        set_global_rng_state(state)
