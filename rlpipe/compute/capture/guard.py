"""Guards: detecting changes to the Python state that a captured function reads.

A tape replays kernels and runs no Python, so it is right only while that state stays as it was. Python can reach a
value only through an argument, a global, a closure, an item, or an attribute that its code names. A guard watches all
of those, and each value that it finds must be of a kind that it understands. Anything else is an obstacle.
"""

import zlib
from collections import deque
from collections.abc import Callable, KeysView
from contextvars import ContextVar
from functools import partial
from inspect import isroutine
from operator import attrgetter, call, methodcaller
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rlpipe.compute.capture import allowed, internals
from rlpipe.compute.capture.allowed import PLAIN
from rlpipe.compute.capture.bytecode import Line
from rlpipe.compute.capture.readings import QuickCheck, Readings
from rlpipe.compute.capture.recording import is_dense

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DATA = (*PLAIN, *_CONTAINERS, np.ndarray)
_NATIVE_METHODS = (BuiltinMethodType, MethodWrapperType, MethodDescriptorType, WrapperDescriptorType)
_CALLED_BY_TORCH = ("forward", "backward", "setup_context")
_READ_NO_ATTRIBUTE = (nn.Sequential, nn.Linear, nn.ReLU, nn.Tanh)  # none that changes their output
_MAX_READINGS = 5000  # beyond this, checking them would cost more than a tape saves
_ABSENT = object()
_requires_grad, _layout = attrgetter("requires_grad"), attrgetter("shape", "dtype")


class Guard:
    """Watches what can be reached from some objects through the names that `watch_line` has been shown.

    Something else answers for the objects that are `exempt`.
    """

    def __init__(self, *exempt: object, **roots: object) -> None:
        self.obstacle: str | None = None
        """What the function does or reaches that a guard cannot watch."""
        self.hook: str | None = None
        """What has a hook. Unlike an obstacle, that may go away."""
        self._readings: dict[tuple[Callable[..., Any], bool], Readings] = {}
        self._period: object = None
        self._quick = QuickCheck()
        self._watched: set[tuple[int, object]] = set()
        self._hookable: list[tuple[str, nn.Module | Tensor | None]] = []
        self._hooks_ever_added: object = None
        self._names: set[str] = set(_CALLED_BY_TORCH)
        self._optional: set[str] = set()
        self._seen: dict[int, object] = {id(each): each for each in exempt}
        self._class_tables: dict[type, object] = {}
        self._holders: list[tuple[str, object, list[KeysView[str]]]] = []  # each with the names that it may have
        if roots:
            self._watch_hooks("every module", None)
            self._measure("torch's default dtype", call, torch.get_default_dtype)
            self._measure("torch's autocast", torch.is_autocast_enabled, "cpu")
            self._measure("torch's autocast", torch.is_autocast_enabled, "cuda")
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

        The first call in a `period` looks at everything. Later ones look only at a `QuickCheck`, which is cheap, and so
        miss a layer or another object that was replaced, frozen or hooked meanwhile.
        """
        if period is not None and period is self._period and self._quick.holds():
            return None
        self._period = period
        for readings in self._readings.values():
            if not readings.hold():
                return next(each.labels[0] for each in readings.each() if not each.hold())
        return self._new_hook() if self._hookable else None

    def has_replacement(self) -> bool:
        """Whether an object or a tensor's memory has been replaced, which `digest` cannot show."""
        return not all(x.hold() for x in self._readings.values() if x.by_identity or x.read is Tensor.data_ptr)

    def digest(self) -> int:
        """A checksum of the numbers that were found, which is the same in every process that finds those."""
        numbers = [x for x in self._readings.values() if not x.by_identity and x.read not in (Tensor.data_ptr, list)]
        found = [f"{label} {value!r}" for x in numbers for label, value in zip(x.labels, x.values, strict=True)]
        return zlib.crc32(repr(sorted(found)).encode())

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def watch_line(self, line: Line, frame: FrameType) -> None:
        """Watch what a line that is about to run in `frame` may read."""
        if line.unknown_opcode:
            self.refuse(f"it has a statement that rlpipe does not follow, {line.unknown_opcode}")
        names = line.attributes | line.optional
        for path in line.paths:
            names.update(self._watch_global(path, frame))
        if frame.f_code.co_name == "__init__":
            names.discard("__setattr__")  # this is how a frozen dataclass fills a new instance
        for name in sorted(names):
            if not allowed.is_plain_attribute(name):
                self.refuse(f"it uses .{name}")
        if new := (names - self._names) | (line.optional - self._optional):
            self._names |= new
            self._optional |= line.optional
            for label, holder, tables in list(self._holders):
                if new & self._optional or not all(map(methodcaller("isdisjoint", new), tables)):
                    self._visit_attributes(label, holder, new)

    def _watch_global(self, path: list[str], frame: FrameType) -> list[str]:
        """Watch a global, through any modules that `path` leads through. Return the attributes that are left."""
        (name, *rest), space = path, frame.f_globals
        if name not in space and name in frame.f_builtins:
            space = frame.f_builtins
        label, value = name, space.get(name, _ABSENT)
        while True:
            if not allowed.is_library(space.get("__name__")) or isinstance(value, _DATA):
                self._watch(label, dict.get, space, name, _ABSENT, visits=False)
            if not (rest and isinstance(value, ModuleType)):
                self._visit(label, value)
                return rest
            module, space, name = value, vars(value), rest.pop(0)
            label, value = f"{label}.{name}", getattr(module, name, _ABSENT)
            if name not in space or not allowed.is_plain_attribute(name):
                self.refuse(f"it uses {label}")

    def _watch(self, label: str, read: Callable[..., Any], holder: object, *key: object, visits: bool = True) -> None:
        """Watch what `read(holder, *key)` returns, and with `visits` what can be reached from that."""
        value = read(holder, *key)
        if (id(holder), key) not in self._watched:
            self._watched.add((id(holder), key))
            self._add(label, not isinstance(value, PLAIN), read, holder, *key)
            if isinstance(value, _DATA) or type(value) is Tensor:
                self._quick.add(not isinstance(value, PLAIN), read, holder, *key)
        if visits:
            self._visit(label, value)

    def _measure(self, label: str, read: Callable[..., Any], *arguments: object) -> None:
        self._add(label, False, read, *arguments)

    def _add(self, label: str, by_identity: bool, read: Callable[..., Any], *arguments: object) -> None:
        empty = Readings(read, by_identity, [[] for _ in arguments], [], [])
        readings = self._readings.setdefault((read, by_identity), empty)
        for column, argument in zip(readings.columns, arguments, strict=True):
            column.append(argument)
        readings.values.append(read(*arguments))
        readings.labels.append(label)

    def _visit(self, label: str, value: Any) -> None:
        """Watch what a value holds, or refuse it if its kind is not understood."""
        if self.obstacle or id(value) in self._seen or (isinstance(value, PLAIN) and not hasattr(value, "__dict__")):
            return
        self._seen[id(value)] = value
        if allowed.is_stateless(value):
            return
        if isinstance(value, Tensor):
            self._visit_tensor(label, value)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._measure(label, _layout, value)
            self._measure(label, np.ndarray.tobytes, value)
            self._quick.add(False, np.ndarray.tobytes, value)
        elif isinstance(value, ContextVar):
            self._watch(label, ContextVar.get, value, None)
        elif isinstance(value, FunctionType | MethodType | partial | property | staticmethod | classmethod):
            self._visit_function(label, value)
        elif isinstance(value, _NATIVE_METHODS):
            self._visit_native(label, value)
        elif isinstance(value, ModuleType):
            self._hold(label, value)
        elif isinstance(value, type):
            self._visit_class(label, value)
        elif allowed.has_visible_state(type(value)) and not isinstance(value, torch.jit.ScriptModule):
            self._visit_instance(label, value)
        else:
            self.refuse(f"it uses {label}, a {type(value).__name__}, whose state cannot be watched")

    def _visit_tensor(self, label: str, tensor: Tensor) -> None:
        if not is_dense(tensor):
            self.refuse(f"{label} is not a plain, dense tensor")
            return
        if tensor.grad_fn is not None:
            self.refuse(f"{label} was computed outside it, with gradients")
        self._measure(f"{label}.data", Tensor.data_ptr, tensor)
        self._measure(f"{label}.requires_grad", _requires_grad, tensor)
        if not isinstance(tensor, nn.Parameter):
            self._measure(f"{label}.shape", Tensor.size, tensor)
            self._measure(f"{label}.stride", Tensor.stride, tensor)
        self._watch_hooks(label, tensor)
        self._hold(label, tensor)

    def _visit_function(self, label: str, function: Any) -> None:
        if isinstance(function, FunctionType):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name == "__class__":  # which `super()` reads, and nothing assigns
                    self._visit(label, cell_contents(cell))
                else:
                    self._watch(name, cell_contents, cell)
            self._hold(label, function)
        if isinstance(function, partial):
            self._visit(label, function.keywords)
        for part in bound_parts(function):
            self._visit(label if isroutine(part) else type(part).__name__, part)

    def _visit_native(self, label: str, function: Any) -> None:
        """A native method is as safe as the object or the class that it belongs to."""
        owner = getattr(function, "__self__", getattr(function, "__objclass__", None))
        is_method = owner is not None and not isinstance(owner, ModuleType)
        if is_method and allowed.is_plain_attribute(function.__name__):
            self._visit(label, owner)
        elif function is getattr or function is hasattr:
            self.refuse(f"it calls {label} with a computed name")
        else:
            self.refuse(f"it calls {label}")

    def _visit_class(self, label: str, kind: type) -> None:
        if not allowed.is_pure_class(kind):
            self.refuse(f"it calls {label}")
        if not _is_followed(kind):
            return
        self._hold(kind.__name__, kind)
        if not allowed.is_library(type(kind).__module__):
            self._visit(label, type(kind))
        for base in kind.__mro__:  # Python calls special methods without their names appearing in any code
            if allowed.is_library(base.__module__):
                continue
            for name, member in vars(base).items():
                if name.startswith("__") and isinstance(member, FunctionType | partial | staticmethod):
                    self._visit(f"{base.__name__}.{name}", member)

    def _visit_instance(self, label: str, value: Any) -> None:
        kind = type(value)
        self._visit(kind.__name__, kind)
        if isinstance(value, _CONTAINERS):
            self._visit_items(label, value)
        if isinstance(value, nn.Module):
            self._visit_module(label, value)
        elif any(allowed.is_torch(each.__module__) for each in kind.__mro__):  # torch's code may read any attribute
            self._visit(label, getattr(value, "__dict__", None))
        if hasattr(value, "__dict__") and not allowed.is_torch(kind.__module__):
            self._measure(f"the attributes of {label}", len, vars(value))  # it may read or set one that is new
            self._add(f"the attributes of {label}", True, vars, value)
        if isinstance(value, BaseModel):
            for table in (value.__pydantic_extra__, value.__pydantic_private__):
                if table is not None:
                    self._measure(f"the keys of {label}", len, table)
            if value.model_config.get("validate_assignment"):  # each assignment then replaces its `__dict__`
                self._quick.add(True, vars, value)
        self._hold(label, value)

    def _visit_items(self, label: str, items: Any) -> None:
        if len(items) + sum(len(each.labels) for each in self._readings.values()) > _MAX_READINGS:
            self.refuse(f"it can reach too many Python values to watch, such as those of {label}")
            return
        if not isinstance(items, tuple | frozenset):
            self._measure(f"the length of {label}", len, items)
            self._quick.add(False, len, items)
        if isinstance(items, dict | set):
            self._measure(f"the keys of {label}", list, items)
        for index, item in enumerate(list(items)):
            if isinstance(items, list | deque):
                read = list.__getitem__ if isinstance(items, list) else deque.__getitem__
                self._watch(f"{label}[{index}]", read, items, index)
                continue
            self._visit(f"{label}[{index}]", item)
            if isinstance(items, dict):
                self._watch(f"{label}[{item if isinstance(item, PLAIN) else index!r}]", dict.get, items, item, _ABSENT)
        if hasattr(type(items), "default_factory"):
            self._visit(label, items.default_factory)

    def _visit_module(self, label: str, module: nn.Module) -> None:
        """Torch's own code is not followed, so watch all that it may read."""
        is_layer = any("forward" in vars(kind) for kind in type(module).__mro__ if _is_torch_layer(kind))
        is_torchs = allowed.is_torch(type(module).__module__)
        if is_layer and type(module) not in _READ_NO_ATTRIBUTE:
            for name in list(vars(module)):
                if not name.startswith("_"):
                    self._watch(f"{label}.{name}", dict.get, vars(module), name, _ABSENT)
        if is_torchs:
            self._watch(f"{label}.forward", dict.get, vars(module), "forward", _ABSENT)
        self._watch_hooks(label, module)
        for table in internals.members(module):
            if table or not (is_torchs and is_layer) or isinstance(module, nn.Sequential):
                self._measure(f"the members of {label}", len, table)
            for name in table:
                self._watch(f"{label}.{name}", dict.get, table, name, _ABSENT)

    def _watch_hooks(self, label: str, holder: nn.Module | Tensor | None) -> None:
        self._hookable.append((label, holder))
        if internals.has_hooks(holder):
            self.hook = label
            self._measure(f"the hooks of {label}", internals.has_hooks, holder)

    def _new_hook(self) -> str | None:
        """Find a newly added hook. Scanning the layers is slow, so it does so only after a hook is added anywhere."""
        if (count := internals.hooks_ever_added()) == self._hooks_ever_added:
            return None
        self._hooks_ever_added = count
        hooked = (f"the hooks of {label}" for label, holder in self._hookable if internals.has_hooks(holder))
        return None if self.hook else next(hooked, None)

    def _hold(self, label: str, holder: object) -> None:
        """Watch the attributes of `holder` that any code names, now or later."""
        kind = holder if isinstance(holder, type) else type(holder)
        tables = [*map(vars, kind.__mro__), *([] if kind is holder else _own_tables(holder))]
        self._holders.append((label, holder, [table.keys() for table in tables]))
        self._visit_attributes(label, holder, set(self._names))

    def _visit_attributes(self, label: str, holder: Any, names: set[str]) -> None:
        if isinstance(holder, type):
            self._visit_class_attributes(label, holder, names)
            return
        is_counted = not isinstance(holder, ModuleType | Tensor) and not allowed.is_torch(type(holder).__module__)
        absent = set() if is_counted else self._optional  # elsewhere, the count of attributes shows a new one
        for table in _own_tables(holder):
            for name in sorted(names & (table.keys() | absent)):
                self._watch(f"{label}.{name}", dict.get, table, name, _ABSENT)
        for base in filter(_is_followed, type(holder).__mro__):
            for name in sorted(names & vars(base).keys()):
                if isinstance(vars(base)[name], MemberDescriptorType):  # a slot
                    self._watch(f"{label}.{name}", getattr, holder, name, _ABSENT)

    def _visit_class_attributes(self, label: str, kind: type, names: set[str]) -> None:
        bases = list(filter(_is_followed, kind.__mro__))
        for name in sorted(names):
            owners = [base for base in bases if name in vars(base)]
            for base in owners:  # `super()` reaches the later ones
                member = vars(base)[name]
                is_itself = isinstance(member, FunctionType | property) or not hasattr(type(member), "__get__")
                if allowed.is_library(base.__module__):
                    self._visit(f"{label}.{name}", member)
                elif base is owners[0] and is_itself:  # this also sees one that a subclass gains
                    self._watch(f"{label}.{name}", getattr, kind, name, _ABSENT)
                else:
                    self._watch_member(base, name)
            if not owners and name in self._optional:
                for base in bases:
                    self._watch_member(base, name)

    def _watch_member(self, kind: type, name: str) -> None:
        if not allowed.is_library(kind.__module__):
            table = self._class_tables.setdefault(kind, vars(kind))
            self._watch(f"{kind.__name__}.{name}", MappingProxyType.get, table, name, _ABSENT)


class _Expired(Guard):
    def changed(self, period: object = None) -> str:
        return "the copy"


def bound_parts(function: object) -> list[Any]:
    """What a method, a partial or a function holds beside its code and its closure."""
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if isinstance(function, staticmethod | classmethod):
        return [function.__func__]
    if isinstance(function, property):
        return [function.fget, function.fset]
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


def _own_tables(holder: Any) -> list[dict[str, Any]]:
    """The dicts that hold an instance's attributes."""
    tables = [vars(holder)] if type(holder).__dictoffset__ else []
    if isinstance(holder, BaseModel):
        tables += [x for x in (holder.__pydantic_extra__, holder.__pydantic_private__) if x is not None]
    return tables


def _is_followed(kind: type) -> bool:
    """Whether a class's own methods are Python code that the tracer follows."""
    return not (allowed.is_torch(kind.__module__) or allowed.is_native(kind))


def _is_torch_layer(kind: type) -> bool:
    return kind is not nn.Module and allowed.is_torch(kind.__module__)
