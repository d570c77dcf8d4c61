"""A short, stable identity for what a config cannot hold: a lambda, a middleware, a model or a dict of arrays."""

import dataclasses
import dis
import hashlib
import inspect
import os
import re
import site
import sys
import sysconfig
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace

import gymnasium
import numpy as np

from rlpipe.utils.secrets import secrets_in

_MOST_VALUES, _MOST_DEPTH = 100_000, 24
_RECENT_SECONDS = 7 * 24 * 3600
_PER_RUN = ("seed", "exp_name")
_COLLECTING = ("append", "extend", "add", "write")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def fingerprint(
    value: object, known: Iterable[object] = (), opaque: tuple[type, ...] = (), run_name: str | None = None
) -> str:
    """Return `name#digest`, which is the same in any process for the same code with the same values.

    The digest covers a callable's code, the values that it closes over, its defaults, its `partial` arguments, the
    globals that it reads, and an object's attributes. It leaves out what differs between the seeds of one experiment:
    anything called `seed`, a module's weights, timestamps, paths that contain `run_name`, and lists that the code
    appends to. Secrets, the code of installed packages, the objects in `known` and instances of the classes in
    `opaque` are left out too.
    """
    description = _Describer(known, opaque, run_name).describe(value)
    return f"{_name(value)}#{hashlib.sha256(repr(description).encode(errors='replace')).hexdigest()[:8]}"


def is_bundled(value: object) -> bool:
    """Whether rlpipe defines this function or class, or this object's class."""
    return str(getattr(_definition(value), "__module__", "")).partition(".")[0] == "rlpipe"


def _definition(value: object) -> object:
    if isinstance(value, partial):
        return _definition(value.func)
    return value if inspect.isroutine(value) or isinstance(value, type) else type(value)


def _name(value: object) -> str:
    return str(getattr(_definition(value), "__name__", ""))


def _is_users(value: object) -> bool:
    """Whether this comes from a script, a notebook, or a module that is not installed."""
    name = str(getattr(_definition(value), "__module__", None))
    if name == "__main__":
        return True
    if is_bundled(value) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)


class _Describer:
    """Converts a value to nested lists of text, without addresses."""

    def __init__(self, known: Iterable[object], opaque: tuple[type, ...], run_name: str | None) -> None:
        self._known = {id(each): each for each in known}
        self._opaque, self._run_name = opaque, run_name
        self._visited: dict[int, object] = {}  # holds each object, so that its id is not used again
        self._count = 0

    def describe(self, value: object, depth: int = 0, is_state: bool = False) -> object:
        """With `is_state`, an array is weights or working memory, so only its shape counts."""
        self._count += 1
        is_too_much = depth > _MOST_DEPTH or self._count > _MOST_VALUES
        if is_too_much or id(value) in self._known or isinstance(value, self._opaque):
            return "..."
        if isinstance(value, float) and abs(value - time.time()) < _RECENT_SECONDS:
            return "a timestamp"
        if isinstance(value, str | os.PathLike):
            if callable(factory := getattr(value, "factory", None)):  # an env id that stands for a callable
                return self.describe(factory, depth + 1)
            return "the run" if self._run_name in Path(value).parts else str(value)
        if value is None or isinstance(value, int | float | complex | bytes | range | slice | Enum | np.generic):
            return repr(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, tuple):
            return [self.describe(each, depth + 1, is_state) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(each, depth + 1, is_state)) for each in value)
        if id(value) in self._visited:
            return _name(value)
        self._visited[id(value)] = value
        if isinstance(value, gymnasium.Space):
            return repr(value)
        if isinstance(value, np.ndarray) or _is_tensor(value):
            return _describe_array(value, is_state)
        is_module = hasattr(type(value), "named_parameters")
        hides_internals = depth > 0 and is_bundled(value) and not is_module  # which hold thread ids and addresses
        is_state = is_state or is_module or is_bundled(value)
        described = [_name(value)]
        for name, part in _parts(value):
            if _is_left_out(name, part) or (hides_internals and name.startswith("_")):
                continue
            if is_module and "_hooks" in name and isinstance(part, Mapping):  # by ids that count up in each process
                part = list(part.values())
            described.append(f"{name}={self.describe(part, depth + 1, is_state)}")
        return hashlib.sha256(repr(described).encode(errors="replace")).hexdigest()


def _is_left_out(name: str, value: object) -> bool:
    is_secret = isinstance(value, str | bytes) and bool(secrets_in({name: str(value)}))
    return is_secret or name.strip("_").lower() in _PER_RUN


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _describe_array(array: object, is_state: bool) -> object:
    if not isinstance(array, np.ndarray):
        tensor = sys.modules["torch"].as_tensor(array)
        with suppress(RuntimeError, TypeError, ValueError):  # a lazy module's parameter has no shape yet
            if is_state:
                return [tuple(tensor.shape), tensor.requires_grad]
            return _describe_array(tensor.double().numpy(force=True), is_state)
        return "a tensor"
    if is_state or array.dtype.hasobject:
        return array.shape
    return [array.shape, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()]


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """The named values on which the behaviour of `value` depends."""
    if isinstance(value, Mapping):
        yield from ((key if isinstance(key, str) else re.sub(r"0x\w+", "", repr(key)), x) for key, x in value.items())
    elif isinstance(value, list | deque):
        yield from (("item", each) for each in value)
    elif isinstance(value, partial):
        yield from {"function": value.func, "arguments": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, MethodType):
        yield from {"function": value.__func__, "self": value.__self__}.items()
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, CodeType):
        yield from ((each.opname, each.argval) for each in dis.get_instructions(value))
    elif isinstance(value, property):
        yield "get", value.fget
    elif isinstance(value, staticmethod | classmethod):
        yield "function", value.__func__
    elif isinstance(value, type):
        if _is_users(value):
            yield "bases", value.__bases__
            yield from ((name, each) for name, each in sorted(vars(value).items()) if _is_declared(name, each))
    elif _has_meaningful_attributes(value):
        yield "class", type(value)
        slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
        yield from sorted({**slots, **getattr(value, "__dict__", {})}.items())


def _is_declared(name: str, member: object) -> bool:
    """Whether a class's author wrote this member, rather than Python."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _has_meaningful_attributes(value: object) -> bool:
    """Another library's object, such as a logger or a progress bar, holds ids and times, unless it is a callable."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
    return is_record or callable(value) or is_bundled(value) or _is_users(value)


def _function_parts(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            variables[name] = cell.cell_contents
    if _is_users(function):
        yield "code", code
        with_default = reversed(code.co_varnames[: code.co_argcount])
        variables |= dict(zip(with_default, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        instructions = list(_instructions(code))
        read = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        for first, second in pairwise(instructions):
            is_collected_in = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _COLLECTING
            if is_collected_in and isinstance(first.argval, str):
                variables.pop(first.argval, None)
    yield from sorted(variables.items())


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
