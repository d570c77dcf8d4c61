"""Guards: detecting changes to the Python state that a captured function reads.

A tape replays kernels and runs no Python, so it is right only while that state stays as it was. A guard starts from
some objects, and follows those of their attributes whose names occur in the code that ran.
"""

import gc
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import attrgetter, call, getitem, is_
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rlpipe.compute.capture import internals

PLAIN = (int, float, complex, str, bytes, np.generic, type(None))

_DATA = (*PLAIN, np.ndarray, dict, list, tuple, deque, set)
_LIBRARIES = {"torch", "numpy", "pydantic", *sys.stdlib_module_names} - {"__main__"}
_HIDE_THEIR_STATE = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.jit.ScriptModule)
_READ_NO_ATTRIBUTE = (nn.Sequential, nn.Linear, nn.ReLU, nn.Tanh)  # none that changes their output
_MAX_READINGS = 5000  # beyond this, checking them would cost more than a tape saves
_ABSENT = object()
_requires_grad = attrgetter("requires_grad")


class _Readings(NamedTuple):
    """What one function returned for many arguments. They are in columns, so that a check is one `map`."""

    read: Callable[..., Any]
    by_identity: bool
    columns: list[list[Any]]
    values: list[Any]
    labels: list[str]

    def hold(self) -> bool:
        now = map(self.read, *self.columns)
        return all(map(is_, now, self.values)) if self.by_identity else list(now) == self.values

    def each(self) -> Iterator["_Readings"]:
        for at in range(len(self.values)):
            one = slice(at, at + 1)
            yield self._replace(
                columns=[x[one] for x in self.columns], values=self.values[one], labels=self.labels[one]
            )


class _Data:
    """The few readings that are checked before every replay: of numbers, plain tensors, arrays and containers."""

    def __init__(self) -> None:
        self._plain_readers: list[Callable[[], object]] = []
        self._plain_values: list[object] = []
        self._object_readers: list[Callable[[], object]] = []
        self._objects: list[object] = []

    def add(self, read: Callable[..., object], *arguments: object) -> None:
        value = read(*arguments)
        if isinstance(value, PLAIN):
            self._plain_readers.append(partial(read, *arguments))
            self._plain_values.append(value)
        else:
            self._object_readers.append(partial(read, *arguments))
            self._objects.append(value)

    def holds(self) -> bool:
        try:
            if self._plain_values and list(map(call, self._plain_readers)) != self._plain_values:
                return False
            return not self._objects or all(map(is_, map(call, self._object_readers), self._objects))
        except Exception:  # as in `_hold`
            return False


class Guard:
    def __init__(self, **roots: object) -> None:
        self.obstacle: str | None = None
        """Why the state cannot be watched, or a tape could not be right whatever the state."""
        self._readings: dict[tuple[Callable[..., Any], bool], _Readings] = {}
        self._period: object = None
        self._data = _Data()
        self._watched: set[tuple[int, object]] = set()
        self._hookable: list[tuple[str, nn.Module | Tensor | None]] = []
        self._hooks_ever_added: object = None
        self._names: set[str] = set()
        self._codes: set[CodeType] = set()
        self._seen: dict[int, object] = {}
        self._holders: list[tuple[str, object]] = []
        for label, root in roots.items():
            self._visit(label, root)

    @classmethod
    def on_layers(cls, module: nn.Module, tensors: bool = False) -> "Guard":
        """A cheaper guard, on which layers make up a module, and perhaps on its parameters and buffers."""
        guard = cls()
        for layer in module.modules():
            for table in filter(None, internals.members(layer) if tensors else [internals.children(layer)]):
                guard._measure("a layer's members", len, table)
                for name, value in table.items():
                    guard._add(name, True, dict.get, table, name, _ABSENT)
                    if isinstance(value, Tensor):
                        guard._measure(name, Tensor.data_ptr, value)
                        guard._measure(name, _requires_grad, value)
        return guard

    def __reduce__(self) -> tuple[Any, ...]:
        return _Expired, ()  # a copy must not watch the original's objects

    def changed(self, period: object = None) -> str | None:
        """The path of something that is no longer as it was found.

        The first call in a `period` looks at everything. Later ones look only at `_Data`, which is cheap, and so
        miss a layer or another object that was replaced, frozen or hooked meanwhile.
        """
        if period is not None and period is self._period and self._data.holds():
            return None
        self._period = period
        for readings in self._readings.values():
            if not _hold(readings):
                return next(each.labels[0] for each in readings.each() if not _hold(each))
        return self._new_hook() if self._hookable else None

    def has_replacement(self) -> bool:
        """Whether an object or a tensor's memory has been replaced, which `digest` cannot show."""
        return not all(_hold(x) for x in self._readings.values() if x.by_identity or x.read is Tensor.data_ptr)

    def digest(self) -> int:
        """A checksum of the numbers that were found, which is the same in every process that finds those."""
        numbers = [x for x in self._readings.values() if not x.by_identity and x.read is not Tensor.data_ptr]
        found = [f"{label} {value!r}" for x in numbers for label, value in zip(x.labels, x.values, strict=True)]
        return zlib.crc32(repr(sorted(found)).encode())

    @contextmanager
    def following_code(self) -> Iterator[None]:
        """Watch what each function that is called in this block may read, from just before it runs."""
        self._watch_hooks("every module", None)
        before, collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # or finalisers and its callbacks would be taken for part of the function
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            if collects:
                gc.enable()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code, space = frame.f_code, frame.f_globals
        if code in self._codes:
            return
        self._codes.add(code)
        is_recorder = space.get("__package__") == __package__  # it runs inside the function that it records
        if is_recorder or _is_library(str(space.get("__name__"))):
            return
        names = set(code.co_names)
        if names & {"getattr", "setattr"}:
            names |= {each for each in code.co_consts if isinstance(each, str)}
        new = names - self._names
        self._names |= new
        try:
            for label, holder in list(self._holders):
                self._visit_attributes(label, holder, new)
            for name in sorted(space.keys() & code.co_names):
                self._watch(name, dict.get, space, name, _ABSENT)
        except Exception as error:  # it would otherwise be raised inside the user's function
            self.obstacle = f"its Python state cannot be read ({error!r})"

    def _watch(self, label: str, read: Callable[..., Any], holder: object, *key: object) -> None:
        """Watch what `read(holder, *key)` returns, and what can be reached from that."""
        if (id(holder), key) in self._watched:
            return
        self._watched.add((id(holder), key))
        value = read(holder, *key)
        self._add(label, not isinstance(value, PLAIN), read, holder, *key)
        if isinstance(value, _DATA) or type(value) is Tensor:
            self._data.add(read, holder, *key)
        self._visit(label, value)

    def _measure(self, label: str, read: Callable[..., Any], *arguments: object) -> None:
        self._add(label, False, read, *arguments)

    def _add(self, label: str, by_identity: bool, read: Callable[..., Any], *arguments: object) -> None:
        empty = _Readings(read, by_identity, [[] for _ in arguments], [], [])
        readings = self._readings.setdefault((read, by_identity), empty)
        for column, argument in zip(readings.columns, arguments, strict=True):
            column.append(argument)
        readings.values.append(read(*arguments))
        readings.labels.append(label)

    def _visit(self, label: str, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._visit_tensor(label, value)
        elif isinstance(value, np.ndarray):
            self._measure(label, np.ndarray.tobytes, value)
            self._data.add(np.ndarray.tobytes, value)
        elif isinstance(value, _HIDE_THEIR_STATE):
            self.obstacle = f"{label} is a {type(value).__name__}, whose state cannot be watched"
        elif isinstance(value, dict | list | tuple | deque | set):
            self._visit_items(label, value)
        elif isinstance(value, ContextVar):
            self._watch(label, ContextVar.get, value, None)
        elif isinstance(value, FunctionType | MethodType | partial):
            self._visit_function(value)
        elif not _is_library(value.__name__ if isinstance(value, ModuleType) else _module_of_class(value)):
            if isinstance(value, nn.Module):
                self._visit_module(label, value)
            if hasattr(value, "__dict__") and not isinstance(value, type | ModuleType) and not _is_torchs(type(value)):
                self._measure(f"the attributes of {label}", len, vars(value))  # it may read or set one that is new
            self._holders.append((label, value))
            self._visit_attributes(label, value, self._names)

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        self._measure(f"{label}.data", Tensor.data_ptr, tensor)
        if isinstance(tensor, nn.Parameter):
            self._measure(f"{label}.requires_grad", _requires_grad, tensor)
        self._watch_hooks(label, tensor)
        if tensor.grad_fn is not None:
            self.obstacle = f"{label} was computed outside it, with gradients"

    def _visit_items(self, label: str, items: Any) -> None:
        if not isinstance(items, tuple):
            self._measure(f"the length of {label}", len, items)
            self._data.add(len, items)
        if len(items) + sum(len(each.labels) for each in self._readings.values()) > _MAX_READINGS:
            self.obstacle = f"it can reach too many Python values to watch, such as those of {label}"
        elif isinstance(items, set):
            self._measure(label, set.issuperset, set(items), items)
        elif isinstance(items, tuple):
            for index, item in enumerate(items):
                self._visit(f"{label}[{index}]", item)
        else:
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                self._watch(f"{label}[{key!r}]", getitem, items, key)

    def _visit_function(self, function: Any) -> None:
        if isinstance(function, FunctionType) and not _is_library(str(function.__module__)):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._watch(name, cell_contents, cell)
        for part in bound_parts(function):
            self._visit(type(part).__name__, part)

    def _visit_module(self, label: str, module: nn.Module) -> None:
        """Torch's own code is not followed, so watch all that it may read."""
        is_layer = any("forward" in vars(kind) for kind in type(module).__mro__ if _is_torch_layer(kind))
        if is_layer and type(module) not in _READ_NO_ATTRIBUTE:
            for name in list(vars(module)):
                if not name.startswith("_"):
                    self._watch(f"{label}.{name}", dict.get, vars(module), name, _ABSENT)
        self._watch_hooks(label, module)
        for table in internals.members(module):
            if table or isinstance(module, nn.Sequential | nn.ModuleList) or not _is_torchs(type(module)):
                self._measure(f"the members of {label}", len, table)
            for name in table:
                self._watch(f"{label}.{name}", dict.get, table, name, _ABSENT)

    def _watch_hooks(self, label: str, holder: nn.Module | Tensor | None) -> None:
        self._hookable.append((label, holder))
        if internals.has_hooks(holder):
            self.obstacle = f"{label} has a hook"
            self._measure(f"the hooks of {label}", internals.has_hooks, holder)

    def _new_hook(self) -> str | None:
        """Find a newly added hook. Scanning the layers is slow, so it does so only after a hook is added anywhere."""
        if (count := internals.hooks_ever_added()) == self._hooks_ever_added:
            return None
        self._hooks_ever_added = count
        hooked = (f"the hooks of {label}" for label, holder in self._hookable if internals.has_hooks(holder))
        return None if self.obstacle else next(hooked, None)

    def _visit_attributes(self, label: str, holder: Any, names: set[str]) -> None:
        own = {} if isinstance(holder, type) else getattr(holder, "__dict__", {})
        if isinstance(holder, BaseModel) and (extra := holder.model_extra):  # a user's own keys in the settings
            for name in sorted(extra.keys() & names):
                self._watch(f"{label}.{name}", dict.get, extra, name, _ABSENT)
        if isinstance(holder, BaseModel) and "vars" in names:  # settings that are read by item, under any name
            self._visit(label, own)
        kinds = holder.__mro__ if isinstance(holder, type) else type(holder).__mro__[:-1]
        inherited = {name: vars(kind)[name] for kind in reversed(kinds) for name in vars(kind).keys() & names}
        for name in sorted((own.keys() & names) | inherited.keys()):
            path, declared = f"{label}.{name}", inherited.get(name)
            if name in own:
                self._watch(path, dict.get, own, name, _ABSENT)
            elif isinstance(declared, MemberDescriptorType) or not hasattr(declared, "__get__"):  # a slot, or data
                self._watch(path, getattr, holder, name, _ABSENT)
            elif isinstance(declared, FunctionType) and not _is_library(str(declared.__module__)):
                if own:  # an instance's attribute would hide the method
                    self._watch(path, dict.get, own, name, _ABSENT)
                self._visit(path, declared)


class _Expired(Guard):
    def changed(self, period: object = None) -> str:
        return "the copy"


def bound_parts(function: object) -> list[Any]:
    """What a method, a partial or a function holds beside its code and its closure."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return []


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has not been assigned
        return _ABSENT


def _is_torchs(kind: type) -> bool:
    """Whether a class is one of torch's, which gain no attributes as they run."""
    return kind.__module__.startswith("torch.")


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _module_of_class(value: object) -> str:
    """An instance counts as the user's whatever its class, since the user's data may be in it."""
    return value.__module__ if isinstance(value, type) else "an instance"


def _is_torch_layer(kind: type) -> bool:
    return kind is not nn.Module and _is_torchs(kind)


def _hold(readings: _Readings) -> bool:
    try:
        return readings.hold()
    except Exception:  # such as an index past the end of a list that has shrunk
        return False
