"""Record the kernels that a function runs, then run them again without Python, modules or autograd in between.

With a small network, that machinery takes most of the time. On a tape every intermediate tensor keeps its memory,
so views cost nothing, and each kernel writes where it wrote before. Compiling goes one step further, and
joins the kernels into one native function, or on a GPU into one CUDA graph.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.compute.capture.kernels import Kernel, cuda_graph, numpy_kernels, torch_kernels
from rlpipe.compute.capture.native import native_kernels
from rlpipe.compute.capture.recording import Attributes, Call, Untraceable, record
from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.data.batch import Batch, leaves

log = logging.getLogger(__name__)

Function = Callable[[Batch], dict[str, Tensor]]
Binder = Callable[[Call], list[Kernel]]

_MAX_INPUT = 2**20  # numbers; beyond this on a CPU, arithmetic takes the time and the intermediates take memory
_PIXEL = 32  # what a pixel counts as, since convolutions use each many times
_MAX_TAPES = 32


class Tapes:
    """Calls functions from a batch to tensors, through one tape for each `key` and shape of the batch.

    A function must depend on nothing but the batch, the key, and tensors that change only in place.
    Even its first result comes from a replay, or a resumed run would round differently.
    While an attribute of the `watched` model is not the one it began with, no tape is used.
    """

    def __init__(self, compiles: bool = False, watched: nn.Module | None = None) -> None:
        self.compiles, self._watched = compiles, watched
        self._attributes = None if watched is None else Attributes(watched)
        self._tapes: dict[Hashable, _Tape | None] = {}
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tapes, (self.compiles, self._watched)  # a policy's copy must not replay on the original's tensors

    def on_tensors(self, function: Function, batch: Batch, key: Hashable, usual_rows: int = 0) -> dict[str, Tensor]:
        """`function(batch)`: bit for bit, or within rounding if it is compiled.

        A batch with fewer than `usual_rows` is not compiled, since a build for each such size would not pay.
        """
        if self._attributes and self._is_stale(self._attributes):
            return function(batch)
        inputs = leaves(batch)
        key = key, *[(path, tensor.shape, tensor.dtype) for path, tensor in inputs]
        if (tape := self._tapes.get(key, _NEW)) is _NEW:
            short = any(tensor.ndim and len(tensor) < usual_rows for _, tensor in inputs[:1])
            tape = self._add(key, function, batch, torch_kernels, not short, torch.default_generator)
        if tape is None:
            return function(batch)
        if not tape.output_arrays:
            for place, (_, tensor) in zip(tape.inputs, inputs, strict=True):
                place.copy_(tensor)
            tape.replay()
            return {name: tensor.clone() for name, tensor in tape.outputs.items()}
        # A replay pushes torch's long code paths out of the CPU's caches, and NumPy's are shorter.
        for array, (_, tensor) in zip(tape.input_arrays, inputs, strict=True):
            array[...] = tensor.numpy(force=tensor.requires_grad)
        tape.replay()
        return {name: torch.from_numpy(array.copy()) for name, array in tape.output_arrays.items()}

    def on_arrays(
        self, function: Function, batch: Batch, key: Hashable, generator: torch.Generator
    ) -> dict[str, Any] | None:
        """`function(batch)` from arrays to arrays, within rounding, or None if it is not taped."""
        if self._attributes and self._is_stale(self._attributes):
            return None
        inputs = leaves(batch)
        key = key, generator, *[(path, array.shape, array.dtype) for path, array in inputs]
        if (tape := self._tapes.get(key, _NEW)) is _NEW:
            tape = self._add(key, function, to_tensors(batch, CPU), numpy_kernels, True, generator)
        if tape is None:
            return None
        for place, (_, array) in zip(tape.input_arrays, inputs, strict=True):
            place[...] = array
        tape.replay()
        return {name: array.copy() for name, array in tape.output_arrays.items()}

    def _add(
        self, key: Hashable, function: Function, batch: Batch, bind: Binder, compiles: bool, generator: torch.Generator
    ) -> "_Tape | None":
        if len(self._tapes) >= _MAX_TAPES:
            del self._tapes[next(iter(self._tapes))]
        self._tapes[key] = None
        if sum(x.numel() * (_PIXEL if x.ndim == 4 else 1) for _, x in leaves(batch) if x.is_cpu) > _MAX_INPUT:
            return None
        batch = batch.map(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))
        try:
            calls, outputs = record(function, batch, generator)
        except Untraceable as error:
            self._warn(error)
            return None
        kernels = self._compiled(calls, bind) if compiles and self.compiles else None
        tape = self._tapes[key] = _Tape(batch, outputs, kernels or [each for call in calls for each in bind(call)])
        return tape

    def _compiled(self, calls: list[Call], bind: Binder) -> list[Kernel] | None:
        try:
            on_gpu = any(tensor.is_cuda for call in calls for tensor in call.tensors)
            return cuda_graph(calls) if on_gpu else native_kernels(calls, bind)
        except Untraceable as error:
            self.compiles = False
            self._warn(error)
            return None

    def _is_stale(self, attributes: Attributes) -> bool:
        if name := attributes.replaced():
            self._warn(Untraceable(f"the model's {name} was replaced; keep it in a tensor, and change that in place"))
        return name is not None

    def _warn(self, error: Untraceable) -> None:
        if not self._warned:
            log.warning("policy.compile is set, but this runs eagerly: %s", error)
        self._warned = True


class _Tape:
    def __init__(self, batch: Batch, outputs: dict[str, Tensor], kernels: list[Kernel]) -> None:
        self._kernels = kernels
        self.inputs = [tensor for _, tensor in leaves(batch)]
        self.outputs = {name: tensor.detach() for name, tensor in outputs.items()}
        self.input_arrays = [tensor.numpy() for tensor in self.inputs if tensor.is_cpu]
        self.output_arrays = {name: tensor.numpy() for name, tensor in self.outputs.items() if tensor.is_cpu}

    def replay(self) -> None:
        for kernel in self._kernels:
            kernel()


_NEW: Any = object()
