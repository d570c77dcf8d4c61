"""Functions that repeat a recorded call, into the memory of its first result."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Call, Untraceable

Kernel = Callable[[], object]

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "div": np.divide,
    "exp": np.exp,
    "log": np.log,
    "lt": np.less,
    "mul": np.multiply,
    "neg": np.negative,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def torch_kernels(call: Call) -> list[Kernel]:
    """The same kernel again, so the same bits."""
    op, args, kwargs, result = call
    if op._schema.is_mutable and all(each.alias_info for each in op._schema.returns):
        has_method = call.name.endswith("_") and call.name != "index_put_"  # whose method refuses a skipped dimension
        return [partial(getattr(Tensor, call.name, op) if has_method else op, *args, **kwargs)]
    if not isinstance(result, Tensor):
        return [lambda: _copy_each(result, op(*args, **kwargs))]
    if op.namespace == "aten" and not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags:
        for function, arguments in _spellings(op, args, result):
            trial = torch.empty_like(result)
            try:
                with warnings.catch_warnings(action="error"):
                    function(*arguments, **kwargs, out=trial)
            except (TypeError, RuntimeError, UserWarning):
                continue
            if trial.stride() == result.stride() and trial.untyped_storage().size() == result.nbytes:
                return [partial(function, *arguments, **kwargs, out=result)]
    return [lambda: result.copy_(op(*args, **kwargs))]


def numpy_kernels(call: Call) -> list[Kernel]:
    """NumPy's version where there is one. On a few rows it takes a third of the time, and may round differently."""
    name, (_, args, kwargs, result) = call.name, call
    if (
        kwargs
        or not isinstance(result, Tensor)
        or any(isinstance(a, Tensor) and a.dtype != torch.float32 for a in args)
    ):
        return torch_kernels(call)
    arrays, out = [a.numpy() if isinstance(a, Tensor) else a for a in args], result.numpy()
    if name in _UFUNCS and len(args) == _UFUNCS[name].nin:
        return [partial(_UFUNCS[name], *arrays, out)]
    if name == "relu":
        return [partial(np.maximum, *arrays, np.zeros_like(out), out=out)]
    if name == "argmax" and len(args) == 2:
        return [partial(arrays[0].argmax, args[1], out)]
    if name == "addmm" and out.size * len(arrays[2]) <= 2**18:  # a larger product would wake OpenBLAS's threads
        return [partial(np.dot, *arrays[1:], out), partial(np.add, out, arrays[0], out)]
    return torch_kernels(call)


def cuda_graph(calls: list[Call]) -> list[Kernel]:
    """All the kernels in one launch. Capturing them does not run them."""
    kernels, graph = [kernel for call in calls for kernel in torch_kernels(call)], torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for kernel in kernels:
                kernel()
    except RuntimeError as error:
        raise Untraceable(f"the CUDA graph could not be captured ({error})") from None
    return [lambda keep_their_tensors=kernels: graph.replay()]  # type: ignore[misc]


def _copy_each(places: Any, results: Any) -> None:
    for place, result in zip(places, results, strict=True):
        if isinstance(place, Tensor):
            place.copy_(result)


def _spellings(op: Any, args: Any, result: Tensor) -> Iterator[tuple[Any, Any]]:
    """Functions that may take `out=`. Those of `torch` have half the overhead of `torch.ops`."""
    name = op.overloadpacket.__name__
    if name in ("add", "sub", "mul", "div") and result.dtype is torch.float32:  # spare each call wrapping a number
        args = [each if isinstance(each, Tensor) else result.new_tensor(each) for each in args]
    if name == "relu":
        yield torch.clamp_min, (*args, 0)
    if hasattr(torch, name):
        yield getattr(torch, name), args
    if name.endswith("_backward") and hasattr(op.overloadpacket, "grad_input"):
        yield (lambda *given, out: op.overloadpacket.grad_input(*given, grad_input=out)), args
