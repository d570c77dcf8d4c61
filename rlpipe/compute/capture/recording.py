"""Finding out which of torch's operations a function runs, on which memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rlpipe.data.batch import Batch

_aten = torch.ops.aten
_UNFILLED = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_TAKE_ONLY_A_SHAPE = {_aten.ones_like, _aten.zeros_like, _aten.full_like, _aten.new_zeros, _aten.new_ones}
_READ_VALUES = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.item, Tensor.__float__, Tensor.__index__)
_BUILD_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Untraceable(Exception):
    """Says why a function cannot be taped, or its tape not compiled."""


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """Such as `add_`. Another library's operation is not to be taken for torch's of that name."""
        return str(self.op.overloadpacket).removeprefix("aten.")

    @property
    def tensors(self) -> list[Tensor]:
        """Those that it is given."""
        return list(_tensors([self.args, list(self.kwargs.values())]))

    @property
    def changed(self) -> list[Tensor]:
        """Those that it writes to."""
        schema = self.op._schema.arguments
        given = dict(zip([each.name for each in schema], self.args, strict=False)) | self.kwargs
        return list(_tensors([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]))


class Attributes:
    """Watches the numbers and tensors that a model's modules hold, since a tape keeps the ones that it found."""

    def __init__(self, model: nn.Module) -> None:
        holders: list[dict[str, Any]] = [x for m in model.modules() for x in (vars(m), m._buffers, m._parameters)]
        self._found: list[tuple[dict[str, Any], str, Any, int | None]] = [
            (holder, name, value, value.data_ptr() if isinstance(value, Tensor) else None)
            for holder in holders
            for name, value in holder.items()
            if isinstance(value, Tensor | np.generic | int | float | str | None) and name != "training"
        ]

    def replaced(self) -> str | None:
        for holder, name, value, address in self._found:
            now: Any = holder.get(name)
            if now is value:
                if address and value.data_ptr() != address:
                    return name
            elif address is not None or type(now) is not type(value) or now != value:
                return name
        return None


def record(
    function: Callable[[Batch], dict[str, Tensor]], batch: Batch, generator: torch.Generator
) -> tuple[list[Call], dict[str, Tensor]]:
    """The calls that `function(batch)` makes, and its outputs. Every tensor and generator is left as it was.

    It runs twice, to show up a function that counts, draws or remembers something outside torch.
    """
    first, second, random_state = _Recorder(), _Recorder(), generator.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices), _Guard():
            with first:
                outputs = function(batch)
            with second:
                function(batch)
    finally:
        generator.set_state(random_state)
        for storage, before in (second.given | first.given).values():
            storage.copy_(before)
    if first.outline != second.outline:
        raise Untraceable("it differs from one call to the next; keep state in tensors, and change those in place")
    return _without_constants(first.calls), outputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.calls: list[Call] = []
        self.given: dict[int, tuple[Any, Any]] = {}
        """The memory that was there before, with a copy of what it held."""
        self.outline: list[Any] = []
        """The calls, in a form that is equal for two recordings that do the same."""
        self._made: dict[int, tuple[int, Tensor]] = {}
        self._literals: dict[int, bytes] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports torch's compiler, which takes two seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.data_dependent_output in op.tags or _has_dynamic_shape(op, args):
            raise Untraceable(f"{op} makes what follows depend on a tensor's values")
        for tensor in _tensors([args, list(kwargs.values())]):
            if (place := _place(tensor)) not in self._made and place not in self.given:
                self.given[place] = tensor.untyped_storage(), tensor.untyped_storage().clone()  # type: ignore[no-untyped-call, unused-ignore]
        if op is _aten.lift_fresh.default:  # a new `torch.tensor(...)`, which may then be changed in place
            op, self._literals[_place(args[0])] = _aten.clone.default, _contents(args[0])
        result = op(*args, **kwargs)
        new = [
            tensor for tensor in _tensors(result) if not (_place(tensor) in self._made or _place(tensor) in self.given)
        ]
        self._made.update({_place(tensor): (len(self.calls), tensor) for tensor in new})
        changes = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
        if changes or (new and op.overloadpacket not in _UNFILLED):
            self.calls.append(
                Call(op, _detached(args), {k: _detached(v) for k, v in kwargs.items()}, _detached(result))
            )
            self.outline.append((op, self._outlined([args, list(kwargs.values())])))
        return result

    def _outlined(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._outlined(each) for each in value]
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float) else None
        place = _place(value)
        origin = self._made[place][0] if place in self._made else self._literals.get(place, place)
        return origin, value.shape, value.stride(), value.storage_offset()


class _Guard(TorchFunctionMode):
    """Refuses the ways out of torch that the recorder would not see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_VALUES:
            raise Untraceable(f"Tensor.{function.__name__} takes values out of torch")
        if function in _BUILD_FROM_LISTS and list(_tensors([each for each in args if not isinstance(each, Tensor)])):
            raise Untraceable(f"{function.__name__}([...]) takes values out of torch; use torch.stack")
        return function(*args, **(kwargs or {}))


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def _without_constants(calls: list[Call]) -> list[Call]:
    """Drop the calls whose result is the same every time, and still there from the recording."""
    changed = {_place(tensor) for call in calls for tensor in call.changed}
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


def _contents(tensor: Tensor) -> bytes:
    return tensor.flatten().contiguous().view(torch.uint8).cpu().numpy().tobytes()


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
