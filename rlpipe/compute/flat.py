"""Parameters as views of one flat tensor.

Clipping, averaging and an optimiser's step are then a handful of operations whatever the number of layers. With a
small network, that count is what takes the time.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn


class FlatParameters:
    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self.named = parameters
        self.tensors = tuple(parameters.values())
        size, device = sum(each.numel() for each in self.tensors), self.tensors[0].device if parameters else None
        self.weights, self.grad = torch.zeros(size, device=device), torch.zeros(size, device=device)
        self.grad_views = tuple(self.views(self.grad).values())
        self._weight_views = tuple(self.views(self.weights).values())
        self._offsets = tuple(each.storage_offset() for each in self._weight_views)
        self._values = self.weights.numpy() if self.weights.is_cpu else None
        self.adopt()

    def is_finite(self) -> bool:
        if self._values is None:
            return math.isfinite(self.weights.sum().item())
        return bool(np.isfinite(self._values).all())  # which starts much sooner than torch

    def holds(self, parameters: dict[str, nn.Parameter]) -> bool:
        """Whether these are the parameters that it was made for, with the same shapes and on the same device."""
        if [(name, id(each)) for name, each in parameters.items()] != [(n, id(each)) for n, each in self.named.items()]:
            return False
        pairs = zip(self.tensors, self._weight_views, strict=True)
        return all(parameter.shape == view.shape and parameter.device == view.device for parameter, view in pairs)

    def adopt(self) -> None:
        """Make the parameters views of `weights`: at first, and after `to()` or another owner has moved their data."""
        storage = self.weights.untyped_storage()  # captured updates run this too, and may not read addresses
        for index, parameter in enumerate(self.tensors):
            if parameter.untyped_storage() is not storage or parameter.storage_offset() != self._offsets[index]:
                parameter.data = self._weight_views[index].copy_(parameter.data)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of `flat`, in that parameter's memory layout."""
        views, offset = {}, 0
        for name, parameter in self.named.items():
            views[name] = flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride(), offset)
            offset += parameter.numel()
        return views
