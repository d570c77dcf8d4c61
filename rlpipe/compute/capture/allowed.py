"""The native code that a captured function may use: its results depend only on arguments that a guard can watch.

Python code needs no entry here, since the tracer follows it. Torch's is the exception: the recording sees its kernels.
"""

import builtins
import sys
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import partial, reduce
from types import (
    EllipsisType,
    GenericAlias,
    MemberDescriptorType,
    MethodDescriptorType,
    NotImplementedType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, Generic

import numpy as np
import torch

from rlpipe.compute.capture import internals

PLAIN = (int, float, complex, str, bytes, np.number, np.bool_, type(None))
"""The types that are compared by value."""

_LIBRARIES = {"torch", "numpy", "pydantic", "typing_extensions", *sys.stdlib_module_names} - {"__main__"}
_IMMUTABLE = (
    *(slice, range, EllipsisType, NotImplementedType, UnionType, GenericAlias, MemberDescriptorType),
    *(np.dtype, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    type(vars(namedtuple("Pair", "first"))["first"]),
)
_WATCHABLE_BASES = {
    *(object, Generic, SimpleNamespace, dict, OrderedDict, defaultdict, list, deque, tuple, set, frozenset),
    *(int, float, str, torch.Size),
}
_PURE_CLASSES = {
    *(bool, complex, type, super, zip, map, filter, enumerate, reversed, partial, np.ndarray, torch.Generator),
    *_IMMUTABLE,
    *_WATCHABLE_BASES,
    *torch.Tensor.__mro__,
    *torch.autograd.Function.__mro__,
}
_BUILTINS = "abs all any callable divmod isinstance issubclass iter len max min next pow round sorted sum"
_PURE_FUNCTIONS = [*(getattr(builtins, name) for name in _BUILTINS.split()), reduce, np.asarray]
_PURE_MODULES = {"math", "_operator", "_abc"}
_TORCH_PACKAGES = ("nn", "functional", "autograd", "distributions", "amp", *internals.PLUMBING)
_SPECIAL_ATTRIBUTES = {
    f"__{name}__" for name in ("init", "post_init", "new", "call", "class", "name", "getitem", "len", "iter", "set")
}
# These methods of allowed types take a computed name, or read or write state that no guard watches.
_HIDDEN_STATE = {"format", "format_map", "gi_frame", "initial_seed", "get_state", "data_ptr", "ctypes", "tofile"}


def is_library(module: object) -> bool:
    """Whether a module's name is torch's, NumPy's, pydantic's or Python's own. Nothing is expected to patch those."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_torch(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


def is_tensor_code(module: str, function: str) -> bool:
    """Whether one of torch's Python functions only computes with tensors, unlike `torch.load` or `torch.seed`."""
    return function == "is_tensor" or f"{module}.".startswith(tuple(f"torch.{each}." for each in _TORCH_PACKAGES))


def is_plain_attribute(name: str) -> bool:
    """Whether an attribute gives no access to other state, as `__dict__` does."""
    return name in _SPECIAL_ATTRIBUTES if name.startswith("__") else name not in _HIDDEN_STATE


def is_stateless(value: Any) -> bool:
    """Whether a value is a constant or a pure native function, and so has nothing to watch."""
    if isinstance(value, (*_IMMUTABLE, np.ufunc, torch.Generator)):  # the recording follows a generator's draws
        return True
    if any(value is each for each in _PURE_FUNCTIONS) or internals.is_operator(value):
        return True
    return type(value) is type(len) and value.__module__ in _PURE_MODULES


def is_pure_class(kind: type) -> bool:
    """Whether calling a class or its methods runs only Python code and allowed native code."""
    if issubclass(kind, np.number | np.bool_) or kind.__module__ == "itertools":
        return True
    return all(x in _PURE_CLASSES or not is_native(x) or issubclass(x, BaseException) for x in kind.__mro__)


def has_visible_state(kind: type) -> bool:
    """Whether an instance keeps all of its state in attributes and items."""
    return all(each in _WATCHABLE_BASES or not is_native(each) for each in kind.__mro__)


def is_native(kind: type) -> bool:
    """Whether a class itself is written in C."""
    if not kind.__flags__ & 1 << 9:  # Py_TPFLAGS_HEAPTYPE, which every Python class has, and some others
        return True
    members = vars(kind)
    methods = [each for each in members.values() if isinstance(each, MethodDescriptorType | WrapperDescriptorType)]
    return any(x.__objclass__ is kind for x in methods) or getattr(members.get("__new__"), "__self__", None) is kind
