"""Tapes: the recorded kernels of a function, run again with no Python, modules or autograd between them.

With a small network, that machinery takes most of the time. On a tape every intermediate tensor keeps its memory,
so views cost nothing, and each kernel writes where it wrote before.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.kernels import Kernel
from rlpipe.compute.capture.recording import Recording
from rlpipe.data.batch import Batch, leaves


class Tape:
    """`kernels` read the tensors of `batch`, and leave their results in `outputs`."""

    def __init__(self, recording: Recording, batch: Batch, outputs: dict[str, Tensor], kernels: list[Kernel]) -> None:
        self.batch, self.outline, self._kernels = batch, recording.outline, kernels
        # Copies go through NumPy: a replay pushes torch's long code paths out of the CPU's caches.
        inputs = enumerate(tensor for _, tensor in leaves(batch))
        self._inputs = [(index, each.numpy()) for index, each in inputs if recording.uses(each, outputs)]
        self._outputs = {name: tensor.detach().numpy() for name, tensor in outputs.items()}

    def on_arrays(self, inputs: list[tuple[str, Any]]) -> dict[str, Any]:
        """The outputs for the `leaves` of a batch of arrays."""
        for index, place in self._inputs:
            place[...] = inputs[index][1]
        for kernel in self._kernels:
            kernel()
        return {name: array.copy() for name, array in self._outputs.items()}

    def on_tensors(self, inputs: list[tuple[str, Any]]) -> dict[str, Tensor]:
        """The outputs for the `leaves` of a batch of tensors."""
        for index, place in self._inputs:
            place[...] = inputs[index][1].numpy()
        with np.errstate(all="ignore"):  # as in torch; the trainer checks for NaN
            for kernel in self._kernels:
                kernel()
        return {name: torch.from_numpy(array.copy()) for name, array in self._outputs.items()}
