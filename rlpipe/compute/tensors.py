"""Converting NumPy experience to the tensors that a network takes."""

import ctypes
import platform
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import tree_map
from rlpipe.data.repeated import Repeated

CPU = torch.device("cpu")

_LARGE = 2**20  # numbers
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def to_tensors(arrays: Any, device: torch.device) -> Any:
    """Move an array or a `Batch` to `device`. Floats become float32; frames stay uint8."""
    return tree_map(partial(_as_tensor, device), arrays)


def network_input(obs: Any) -> Any:
    """Observations as a model takes them: float32, with uint8 images `[..., channels, height, width]` in [0, 1]."""
    return tree_map(_as_float, obs)


def _as_tensor(device: torch.device, array: Any) -> Tensor | Repeated:
    if type(array) is Repeated:
        return array.converted(partial(_as_tensor, device))
    tensor = torch.from_numpy(np.asarray(array, order="C")) if type(array) is np.ndarray else torch.as_tensor(array)
    if (dtype := tensor.dtype) is torch.float64:
        tensor = tensor.float()
    if (dtype is torch.uint8 and tensor.ndim >= 4) or tensor.numel() >= _LARGE:
        _keep_freed_memory()
    if device is CPU and tensor.is_cpu:
        return tensor
    if tensor.is_cpu and device.type == "cuda":  # through pinned memory, so that the host need not wait for the GPU
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _as_float(obs: Tensor | Repeated) -> Tensor | Repeated:
    if obs.dtype is torch.float32:
        return obs
    if isinstance(obs, Repeated):
        return Repeated(_as_float(obs.values), obs.index)
    if obs.dtype == torch.uint8 and obs.ndim >= 4:
        return obs.float().div_(255)
    return obs.float()


@cache
def _keep_freed_memory() -> None:
    """Have glibc reuse the large blocks that minibatches of images, or of thousands of rows, take.

    By default it returns them to the system after each update, and faulting them in again takes a fifth of the next.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(_M_MMAP_THRESHOLD, 128 << 20) or mallopt(_M_MMAP_THRESHOLD, 32 << 20):  # the most, before 2.35
            mallopt(_M_TRIM_THRESHOLD, 512 << 20)
