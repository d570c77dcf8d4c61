"""Between NumPy experience and a network's tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import tree_map


def to_tensors(arrays: Any, device: torch.device) -> Any:
    """Move an array or a `Batch` to `device`. Floats become float32; frames stay uint8."""

    def convert(array: Any) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(device)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return tensor if device.type == "cpu" else tensor.to(device)

    return tree_map(convert, arrays)


def network_input(obs: Any) -> Any:
    """Observations as every model receives them: float32, and images scaled to [0, 1]."""
    return tree_map(_as_float, obs)


def _as_float(obs: Tensor) -> Tensor:
    if obs.dtype == torch.uint8 and obs.ndim == 4:
        return obs.float().div_(255)
    return obs.float()
