"""Between NumPy experience and a network's tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import tree_map

CPU = torch.device("cpu")


def to_tensors(arrays: Any, device: torch.device) -> Any:
    """Move an array or a `Batch` to `device`. Floats become float32; frames stay uint8."""

    tensors = tree_map(_as_tensor, arrays)
    return tensors if device == CPU else tree_map(lambda tensor: tensor.to(device), tensors)


def network_input(obs: Any) -> Any:
    """Observations as every model receives them: float32, and images scaled to [0, 1]."""
    return tree_map(_as_float, obs)


def _as_tensor(array: Any) -> Tensor:
    tensor = torch.from_numpy(np.asarray(array, order="C")) if type(array) is np.ndarray else torch.as_tensor(array)
    return tensor.float() if tensor.dtype is torch.float64 else tensor


def _as_float(obs: Tensor) -> Tensor:
    if obs.dtype is torch.float32:
        return obs
    if obs.dtype == torch.uint8 and obs.ndim == 4:
        return obs.float().div_(255)
    return obs.float()
