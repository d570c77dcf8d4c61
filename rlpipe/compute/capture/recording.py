"""Recording which of torch's kernels a function runs, and on which memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlpipe.compute.capture import internals
from rlpipe.compute.capture.host import HostSteps
from rlpipe.data.batch import Batch, leaves
from rlpipe.utils.host import HOST

Function = Callable[[Batch], dict[str, Tensor]]

_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_TAKE_ONLY_A_SHAPE = {"ones_like", "zeros_like", "full_like", "new_zeros", "new_ones"}
_READ_VALUES = {
    "numpy",
    "tolist",
    "item",
    "__array__",
    "__dlpack__",
    "__float__",
    "__index__",
    "__repr__",
    "__format__",
}
_BUILD_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)


class Untraceable(Exception):
    """Says why a function cannot be taped, or its tape cannot be compiled."""


class Call(NamedTuple):
    """One kernel, with its arguments and its result."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return _name(self.op)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors among its arguments."""
        return list(_tensors([self.args, list(self.kwargs.values())]))

    @property
    def results(self) -> list[Tensor]:
        return list(_tensors(self.result))

    @property
    def named_arguments(self) -> dict[str, Any]:
        """Every argument by its name in the kernel's schema, defaults included."""
        given = {each.name: each.default for each in internals.arguments(self.op)}
        return given | dict(zip(given, self.args, strict=False)) | self.kwargs

    @property
    def written(self) -> list[Tensor]:
        """The arguments that it changes in place."""
        given = self.named_arguments
        return list(_tensors([given[each.name] for each in internals.arguments(self.op) if each.is_written]))


class Recording:
    """One real call of a function, with the kernels that it ran. `undo` puts tensors and generators back.

    With a `host`, the function may have host steps.
    """

    def __init__(self, host: HostSteps | None = None) -> None:
        self.host = host
        self.obstacle: str | None = None
        """Why repeating these kernels would not repeat the function."""
        self.is_final = False
        """Whether it did something that `undo` cannot undo."""
        self.outline: list[Any] = []
        """The calls, in a form that is equal for two recordings that do the same."""
        self.draws: list[bytes] = []
        """The state that a generator had at each random draw."""
        self._calls: list[Call] = []
        self._given: dict[int, tuple[Any, Any]] = {}  # memory that was there before, and a copy of what it held
        self._made: dict[int, tuple[int, Tensor]] = {}
        self._literals: dict[int, bytes] = {}
        self._returned: set[int] = set()
        self.own_generators: list[torch.Generator] = []
        """The generators that it drew from, beside torch's default ones."""
        defaults = [torch.default_generator, *torch.cuda.default_generators]  # the latter once CUDA is in use
        self._defaults = [(each, each.get_state()) for each in defaults]
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._drew_from_a_default = False  # if not, they are left alone, since another thread may be drawing

    @classmethod
    def rehearsal(cls, function: Function, batch: Batch, host: HostSteps | None = None) -> "Recording":
        """Record a call, and undo it."""
        recording = cls(host)
        try:
            recording.run(function, batch)
        finally:
            recording.undo()
        return recording

    def run(self, function: Function, batch: Batch) -> dict[str, Tensor]:
        token = HOST.set(self.host)
        try:
            with _WaysOut(self._note), internals.intercepting(self._record):
                outputs = function(batch)
        finally:
            HOST.reset(token)
        if self.host and self.host.has_missed_a_draw:
            self._note("it draws from a NumPy generator")
        self._returned = set(map(place_of, _tensors(list(outputs.values()))))
        return outputs

    def undo(self) -> None:
        for generator, state in reversed(self._defaults * self._drew_from_a_default + self._generators):
            generator.set_state(state)
        if self.host:
            self.host.undo()
        self.undo_tensors()

    def undo_tensors(self) -> None:
        for storage, before in self._given.values():
            storage.copy_(before)

    def inputs(self, batch: Batch) -> list[tuple[int, Tensor]]:
        """Those of the `leaves` of its batch that a kernel read or the function returned, by their index."""
        used = self._returned | self._given.keys()
        return [(index, tensor) for index, (_, tensor) in enumerate(leaves(batch)) if place_of(tensor) in used]

    def stray_call(self, device: torch.device) -> Call | None:
        """A call with a tensor on another device."""
        return next((x for x in self.calls() if any(t.device != device for t in x.tensors + x.results)), None)

    def has_made(self, tensor: Tensor) -> bool:
        return place_of(tensor) in self._made

    def writes_to(self, tensors: list[Tensor]) -> bool:
        return bool(self._written() & set(map(place_of, tensors)))

    def calls(self) -> list[Call]:
        """The calls to repeat. One whose result is the same every time is left out, since that is still there."""
        written = self._written()
        constant: set[int] = set()
        kept = []
        for call in self._calls:
            sources = [] if call.name in _TAKE_ONLY_A_SHAPE else call.tensors
            results = {place_of(tensor) for tensor in call.results}
            is_random = torch.Tag.nondeterministic_seeded in call.op.tags
            is_pure = call.op.namespace == "aten" and not (is_random or internals.writes_to_arguments(call.op))
            if is_pure and not results & written and all(place_of(tensor) in constant for tensor in sources):
                constant |= results
            else:
                kept.append(call)
        return kept

    def _written(self) -> set[int]:
        return {place_of(tensor) for call in self._calls for tensor in call.written}

    def _note(self, obstacle: str) -> None:
        """Record an obstacle without raising, so that the function's Python side effects happen once and in full."""
        if not (self.host and self.host.is_running):
            self.obstacle = self.obstacle or obstacle

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.data_dependent_output in op.tags or _has_dynamic_shape(op, args):
            self._note(f"it branches on a tensor's values, or takes a shape from them ({op})")
        if op.namespace == "c10d":
            self._note("it exchanges tensors between ranks")
        given = [args, list(kwargs.values())]
        if self.is_final or not all(map(is_dense, _tensors(given))):
            return self._give_way(op(*args, **kwargs))
        own = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        is_random = own or torch.Tag.nondeterministic_seeded in op.tags
        states = [(each, each.get_state()) for each in own or [torch.default_generator]] if is_random else []
        self._generators += states
        self._drew_from_a_default |= bool(is_random and not own)
        self.own_generators += [each for each in own if each not in self.own_generators]
        for tensor in _tensors(given):
            if not self._knows(tensor):
                self._given[place_of(tensor)] = tensor.untyped_storage(), tensor.untyped_storage().clone()  # type: ignore[no-untyped-call, unused-ignore]
        if _name(op) == "lift_fresh" and not args[0].untyped_storage().resizable():
            self._note("it makes a tensor from a NumPy array; keep the values in a tensor")
        elif _name(op) == "lift_fresh":  # a new `torch.tensor(...)`, which may then be changed in place
            op, self._literals[place_of(args[0])] = torch.ops.aten.clone.default, _contents(args[0])
        result = op(*args, **kwargs)
        if not all(map(is_dense, _tensors(result))):
            return self._give_way(result)
        self.draws += [_contents(state) for each, state in states if not each.get_state().equal(state)]
        new = [tensor for tensor in _tensors(result) if not self._knows(tensor)]
        self._made.update(
            {place_of(tensor): (len(self._calls), tensor.detach()) for tensor in new}
        )  # or autograd's graph would live on
        writes = internals.writes_to_arguments(op) and torch.Tag.inplace_view not in op.tags
        if writes or (new and _name(op) not in _UNFILLED):
            keywords = {name: _detached(value) for name, value in kwargs.items()}
            self._calls.append(Call(op, _detached(args), keywords, _detached(result)))
            self.outline.append((op, self._outlined(given)))
        return result

    def _give_way(self, result: Any) -> Any:
        """Stop recording, at a tensor whose memory cannot be saved."""
        self._note("it uses a tensor that is not dense")
        self.is_final = True
        return result

    def _knows(self, tensor: Tensor) -> bool:
        return place_of(tensor) in self._made or place_of(tensor) in self._given

    def _outlined(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._outlined(each) for each in value]
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, int | float) else None
        place = place_of(value)
        origin = self._made[place][0] if place in self._made else self._literals.get(place, place)
        return origin, value.shape, value.stride(), value.storage_offset()


class _WaysOut(TorchFunctionMode):
    """Reports the calls that take values out of torch without running a kernel."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if function is torch.nn.functional.one_hot:
            function = _one_hot
        elif name in _READ_VALUES:
            self._note(f"Tensor.{name} takes values out of torch")
        elif name == "__get__" and (field := getattr(function.__self__, "__name__", "")) in ("grad", "_version"):
            self._note(f"it reads Tensor.{field}")
        elif name == "__set__" and getattr(function.__self__, "__name__", "") == "data":
            self._note("it moves a tensor to other memory, as flatten_parameters() or assigning to .data does")
        elif name in ("backward", "register_hook"):
            self._note(f"it calls Tensor.{name}")
        elif function in _BUILD_FROM_LISTS and _nests_tensors([*args, *(kwargs or {}).values()]):
            self._note(f"{name}([...]) takes values out of torch; use torch.stack")
        elif name in ("__getitem__", "__setitem__") and _nests_tensors(
            args[1] if type(args[1]) is tuple else args[1:2]
        ):
            self._note("an index that is a list of tensors takes values out of torch; use torch.stack")
        elif name == "tensor_split" and len(list(_tensors([args, list((kwargs or {}).values())]))) > 1:
            self._note("tensor_split takes a shape from a tensor's values")
        return function(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the values to check their range, which `scatter` does by itself."""
    if num_classes < 1 or tensor.dtype is not torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor.unsqueeze(-1), 1)


def _nests_tensors(arguments: Iterable[Any]) -> bool:
    """Whether an argument is a list or a tuple with a tensor in it."""
    return bool(list(_tensors([each for each in arguments if not isinstance(each, Tensor)])))


@cache
def _name(op: Any) -> str:
    """Such as `add_`. Another library's operation keeps its namespace, so that it is not taken for torch's."""
    return str(op.overloadpacket).removeprefix("aten.")


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if _name(op) == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is one block of memory with strides, unlike a sparse one or a subclass."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def place_of(tensor: Tensor) -> int:
    """The address of the memory that a tensor and its views share."""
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
