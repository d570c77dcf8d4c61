"""Finding out which of torch's operations a function runs, on which memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlpipe.data.batch import Batch

_aten = torch.ops.aten
_UNFILLED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_TAKE_ONLY_A_SHAPE = {_aten.ones_like, _aten.zeros_like, _aten.full_like, _aten.new_zeros, _aten.new_ones}


class Untraceable(Exception):
    """Says why a function cannot be taped, or its tape not compiled."""


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__  # type: ignore[no-any-return]

    @property
    def tensors(self) -> list[Tensor]:
        """Those that it is given."""
        return list(_tensors([self.args, list(self.kwargs.values())]))


def record(
    function: Callable[[Batch], dict[str, Tensor]], batch: Batch, generator: torch.Generator
) -> tuple[list[Call], dict[str, Tensor]]:
    """The calls that `function(batch)` makes, and its outputs. Every tensor and generator is left as it was."""
    recorder, random_state = _Recorder(), generator.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices), _Guard(), recorder:
            outputs = function(batch)
    finally:
        generator.set_state(random_state)
        for storage, before in recorder.given.values():
            storage.copy_(before)
    return _without_constants(recorder.calls), outputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.calls: list[Call] = []
        self.given: dict[int, tuple[Any, Any]] = {}
        """The memory that was there before, with a copy of what it held."""
        self._made: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes two seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags or _has_dynamic_shape(op, args):
            raise Untraceable(f"{op} makes what follows depend on a tensor's values")
        for tensor in _tensors([args, list(kwargs.values())]):
            if (place := _place(tensor)) not in self._made and place not in self.given:
                self.given[place] = tensor.untyped_storage(), tensor.untyped_storage().clone()  # type: ignore[no-untyped-call]
        if op is _aten.lift_fresh.default:  # a new `torch.tensor(...)`, which may then be changed in place
            op = _aten.clone.default
        result = op(*args, **kwargs)
        new = [tensor for tensor in _tensors(result) if _place(tensor) not in self._made.keys() | self.given.keys()]
        self._made.update({_place(tensor): tensor for tensor in new})
        changes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if changes or (new and op.overloadpacket not in _UNFILLED):
            self.calls.append(
                Call(op, _detached(args), {k: _detached(v) for k, v in kwargs.items()}, _detached(result))
            )
        return result


class _Guard(TorchFunctionMode):
    """Refuses the ways out of torch that the recorder would not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise Untraceable(f"Tensor.{function.__name__} takes values out of torch")
        return function(*args, **(kwargs or {}))


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _without_constants(calls: list[Call]) -> list[Call]:
    """Drop the calls whose result is the same every time, and still there from the recording."""
    changed = {_place(tensor) for call in calls if call.op._schema.is_mutable for tensor in call.tensors[:1]}
    changed |= {_place(tensor) for call in calls if call.op._schema.is_mutable for tensor in _tensors(call.result)}
    constant: set[int] = set()
    kept = []
    for call in calls:
        sources = [] if call.op.overloadpacket in _TAKE_ONLY_A_SHAPE else call.tensors
        results = {_place(tensor) for tensor in _tensors(call.result)}
        repeats = not call.op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in call.op.tags
        if repeats and not results & changed and all(_place(tensor) in constant for tensor in sources):
            constant |= results
        else:
            kept.append(call)
    return kept


def _place(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    return type(value)(map(_detached, value)) if type(value) in (list, tuple) else value
