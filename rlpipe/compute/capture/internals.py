"""Every use of torch's private API. If a release of torch changes one, capture fails and plain torch takes over."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

PLUMBING = ("_tensor", "_ops", "_VF", "_jit_internal", "_opaque_base", "_library.simple_registry", "utils._contextlib")
"""The private modules of torch through which ordinary calls on tensors pass."""


class Argument(NamedTuple):
    name: str
    default: Any
    is_written: bool


def intercepting(handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> AbstractContextManager[Any]:
    """A context in which `handle(op, args, kwargs)` runs in place of each of torch's kernels, backward ones too."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first operation imports torch's compiler, which takes two seconds

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handle(op, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call, unused-ignore]


def is_operator(value: Any) -> bool:
    """Whether a value is one of torch's native operations on tensors, which a recording sees."""
    if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return True
    if type(value) is not type(len) or value.__name__ in ("frombuffer", "from_file"):
        return False
    spaces = torch._C._VariableFunctions, torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft  # type: ignore[attr-defined, unused-ignore]
    return any(getattr(each, value.__name__, None) == value for each in spaces)


@cache
def arguments(op: Any) -> list[Argument]:
    schema = op._schema.arguments
    return [Argument(x.name, x.default_value, bool(x.alias_info and x.alias_info.is_write)) for x in schema]


def writes_to_arguments(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def returns_only_arguments(op: Any) -> bool:
    return all(each.alias_info for each in op._schema.returns)


def members(module: nn.Module) -> list[dict[str, Any]]:
    """The live tables of a module's parameters, buffers and children."""
    return [module._parameters, module._buffers, module._modules]


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks(holder: nn.Module | Tensor | None) -> bool:
    """Whether a tensor or a module has a forward or backward hook; for None, whether all modules have."""
    owner, prefix = (torch.nn.modules.module, "_global") if holder is None else (holder, "")
    kinds = ("backward",) if isinstance(holder, Tensor) else ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(owner, f"{prefix}_{kind}_hooks", None) for kind in kinds)


def hooks_ever_added() -> object:
    """A value that changes whenever a hook is added to anything."""
    return getattr(RemovableHandle, "next_id", object())


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_from(pool: Any, device: torch.device) -> None:
    """Tell the GPU's allocator that a failed capture is over. Until then it cannot empty its cache."""
    with suppress(RuntimeError):  # torch has told it already
        torch._C._cuda_endAllocateToPool(device.index, pool)


def set_training(module: nn.Module, training: bool) -> None:
    """`module.train(training)`, without the `__setattr__` that takes most of its time."""
    if type(module).train is not nn.Module.train or "train" in vars(module) or "training" not in vars(module):
        module.train(training)
        return
    vars(module)["training"] = training
    for child in module._modules.values():
        if child is not None:
            set_training(child, training)
