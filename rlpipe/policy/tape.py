"""Record the kernels that a function runs, then run them again without Python, modules or autograd in between.

With a small network on a CPU, that machinery takes most of the time. A tape does what a CUDA graph does on a
GPU: every intermediate tensor keeps its memory, so views cost nothing, and each kernel writes where it wrote before.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rlpipe.data.batch import Batch, leaves
from rlpipe.policy.kernels import Kernel, numpy_kernels, torch_kernels
from rlpipe.policy.tensors import CPU, to_tensors

Function = Callable[[Batch], dict[str, Tensor]]

_MAX_INPUT = 2**18  # numbers; beyond this, arithmetic takes the time and the intermediates take memory
_MAX_TAPES = 16


class Tapes:
    """Calls functions from a batch to tensors, through one tape for each `key` and shape of the batch.

    A function must depend on nothing but the batch, the key, and tensors that change only in place.
    """

    def __init__(self, compiles: bool = False) -> None:
        self._exact: dict[Hashable, _Tape] = {}
        self._quick: dict[Hashable, _Tape] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Tapes, ()  # a copy of a policy must not replay on the original's tensors

    def on_tensors(self, function: Function, batch: Batch, key: Hashable) -> dict[str, Tensor]:
        """`function(batch)`, bit for bit."""
        inputs = list(leaves(batch))
        key = key, *[(path, tensor.shape, tensor.dtype) for path, tensor in inputs]
        if tape := self._exact.get(key):
            for place, (_, tensor) in zip(tape.inputs, inputs, strict=True):
                place.copy_(tensor)
            tape.replay()
        elif len(self._exact) < _MAX_TAPES and sum(tensor.numel() for _, tensor in inputs) <= _MAX_INPUT:
            tape = self._exact[key] = _Tape(function, batch, torch_kernels)
        else:
            return function(batch)
        return {name: tensor.clone() for name, tensor in tape.outputs.items()}

    def on_arrays(self, function: Function, batch: Batch, key: Hashable, generator: torch.Generator) -> dict[str, Any]:
        """`function(batch)` from arrays to arrays, within rounding. It may change nothing but `generator`."""
        inputs = list(leaves(batch))
        key = key, generator, *[(path, array.shape, array.dtype) for path, array in inputs]
        if (tape := self._quick.get(key)) is None:
            if len(self._quick) >= _MAX_TAPES:
                del self._quick[next(iter(self._quick))]
            # The first answer comes from a replay like the rest, or a resumed run would round differently.
            state = generator.get_state()
            tape = self._quick[key] = _Tape(function, to_tensors(batch, CPU), numpy_kernels)
            generator.set_state(state)
        for place, (_, array) in zip(tape.input_arrays, inputs, strict=True):
            place[...] = array
        tape.replay()
        return {name: array.copy() for name, array in tape.output_arrays.items()}


class _Tape:
    def __init__(self, function: Function, batch: Batch, bind: Callable[..., list[Kernel]]) -> None:
        batch = batch.map(lambda tensor: tensor.detach().clone(memory_format=torch.contiguous_format))
        with _Recorder(bind) as recorder:
            outputs = function(batch)
        self._kernels = recorder.kernels
        self.inputs = [tensor for _, tensor in leaves(batch)]
        self.outputs = {name: tensor.detach() for name, tensor in outputs.items()}
        self.input_arrays = [tensor.numpy() for tensor in self.inputs]
        self.output_arrays = {name: tensor.numpy() for name, tensor in self.outputs.items()}

    def replay(self) -> None:
        for kernel in self._kernels:
            kernel()


class _Recorder(TorchDispatchMode):
    def __init__(self, bind: Callable[..., list[Kernel]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []
        self._bind = bind

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports the compiler, which takes two seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        args, kwargs = _detached(args), {name: _detached(value) for name, value in (kwargs or {}).items()}
        if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
            raise RuntimeError(f"{op} makes what follows depend on a tensor's values, so it cannot be taped")
        if torch.Tag.inplace_view in op.tags or op.overloadpacket is torch.ops.aten.empty:
            pass
        elif op._schema.is_mutable:
            self.kernels.append(partial(getattr(Tensor, op.overloadpacket.__name__, op), *args, **kwargs))
        elif not _is_view(result, args):
            self.kernels += self._bind(op, args, kwargs, _detached(result))
        return result


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    return type(value)(map(_detached, value)) if type(value) in (list, tuple) else value


def _is_view(result: Any, args: Any) -> bool:
    """Whether `result` is a view, or several, of the first argument."""
    first = result[0] if isinstance(result, list | tuple) else result
    if not (args and isinstance(args[0], Tensor) and isinstance(first, Tensor)):
        return False
    return first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
