"""Kernels: functions that repeat a recorded call, and write into the memory of its first result."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture import internals
from rlpipe.compute.capture.recording import Call

Kernel = Callable[[], object]

_UFUNCS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("add", "abs", "exp", "log", "tanh", "sin", "cos", "minimum", "maximum")},
    **{name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_not")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_SAME_IN_NUMPY = (
    torch.float32,
    torch.float64,
    torch.int64,
    torch.bool,
)  # narrower integers meet large numbers otherwise
_EXACT = ("add", "div", "mul", "neg", "sub")  # IEEE 754 allows these one result only
_SMALL = 2**15  # elements; NumPy starts sooner than torch, but has one thread


def exact_kernels(call: Call) -> list[Kernel]:
    """Repeat a call with the same bits: in NumPy if it is a small copy or basic arithmetic, and else in torch."""
    name, (_, args, _, result) = call.name.removesuffix("_"), call
    if _suits_numpy(call) and result.numel() <= _SMALL:
        arrays = [each.numpy() if isinstance(each, Tensor) else each for each in args]
        if name == "copy" and len(args) == 2:
            return [partial(arrays[0].__setitem__, ..., arrays[1])]
        if name in _EXACT and len(args) == _UFUNCS[name].nin and all(isinstance(each, Tensor) for each in args):
            return [partial(_UFUNCS[name], *arrays, result.numpy())]
    return _torch_kernels(call)


def _suits_numpy(call: Call) -> bool:
    has_floats = all(each.dtype is torch.float32 for each in call.tensors)
    return has_floats and not call.kwargs and isinstance(call.result, Tensor)


def _torch_kernels(call: Call) -> list[Kernel]:
    op, args, kwargs, result = call
    writes = internals.writes_to_arguments(op)
    if writes and internals.returns_only_arguments(op):
        has_method = call.name.endswith("_") and call.name != "index_put_"  # whose method refuses a skipped dimension
        return [partial(getattr(Tensor, call.name, op) if has_method else op, *args, **kwargs)]
    if not isinstance(result, Tensor):
        return [lambda: _copy_each(result, op(*args, **kwargs))]
    if op.namespace == "aten" and not writes and torch.Tag.nondeterministic_seeded not in op.tags:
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
    """Repeat a call in NumPy where possible. On a few rows that is three times as fast; it may round differently."""
    name, (_, args, kwargs, result) = call.name, call
    if not isinstance(result, Tensor) or not all(each.dtype in _SAME_IN_NUMPY for each in (*call.tensors, result)):
        return _torch_kernels(call)
    arrays, out = [a.numpy() if isinstance(a, Tensor) else a for a in args], result.numpy()
    if name in ("clone", "_to_copy", "copy_"):
        return [partial(out.__setitem__, ..., arrays[1] if name == "copy_" else arrays[0])]
    makes_floats = result.is_floating_point() and not any(each.is_floating_point() for each in call.tensors)
    if kwargs or makes_floats:  # NumPy would choose another precision
        return _torch_kernels(call)
    if name in _UFUNCS and len(args) == _UFUNCS[name].nin:
        return [partial(_UFUNCS[name], *arrays, out=out)]
    if name == "pow" and isinstance(args[1], int) and args[1] == 2:
        return [partial(np.square, arrays[0], out)]
    if name == "where":
        return [partial(out.__setitem__, ..., arrays[2]), partial(np.copyto, out, arrays[1], where=arrays[0])]
    if name == "stack":
        places = result.unbind(call.named_arguments["dim"])
        return [
            partial(place.numpy().__setitem__, ..., part.numpy()) for place, part in zip(places, args[0], strict=True)
        ]
    if not _suits_numpy(call):
        return _torch_kernels(call)
    if name in ("relu", "relu_"):
        return [partial(np.maximum, *arrays, np.zeros_like(out), out=out)]
    if name == "argmax" and len(args) == 2:
        return [partial(arrays[0].argmax, args[1], out)]
    if name == "addmm" and out.size * len(arrays[2]) <= 2**18:  # a larger product would wake OpenBLAS's threads
        return [partial(np.dot, *arrays[1:], out), partial(np.add, out, arrays[0], out)]
    return _torch_kernels(call)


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
