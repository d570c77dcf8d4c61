"""Serialise nested values as JSON plus raw arrays, for network messages and snapshots.

Unlike a pickle, it can build nothing but the types listed here.
"""

import importlib
import json
import math
import re
import struct
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rlpipe.utils.errors import UsageError

Array = NDArray[Any]
Buffer = bytes | bytearray | memoryview

_ALIGNMENT = 16
_NUMERIC = "biufc"
_kinds: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_builders: dict[str, Callable[[Any], Any]] = {}


class DecodeError(ValueError):
    """The data was not made by this module, or is damaged."""


class Deferred:
    """Stands for an array whose contents are fetched only when they are written, such as from a GPU, in parts.

    `read` returns a slice of the rows, or of the flattened elements, as an array.
    """

    def __init__(self, shape: Sequence[int], read: Callable[[slice], Array], is_gpu_tensor: bool = False) -> None:
        self.shape, self._read, self.is_gpu_tensor = tuple(shape), read, is_gpu_tensor
        empty = read(slice(0))
        self.dtype, self._row_bytes = empty.dtype, empty.itemsize * math.prod(empty.shape[1:])
        self.nbytes = empty.itemsize * math.prod(shape)

    @classmethod
    def of_rows(cls, count: int, read: Callable[[slice], Array]) -> Self:
        return cls((count, *read(slice(0)).shape[1:]), read)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._read(slice(None)), dtype).reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (np.asarray(self),)  # a copy is a plain array

    def byte_range(self, start: int, stop: int) -> NDArray[np.uint8]:
        first, skipped = divmod(start, self._row_bytes)
        rows = self._read(slice(first, math.ceil(stop / self._row_bytes)))
        return raw_bytes(rows)[skipped : skipped + stop - start]


def register(kind: type, name: str, take_apart: Callable[[Any], Any], build: Callable[[Any], Any]) -> None:
    """Make a type serialisable. `name` is stored in files, so it must never change."""
    _kinds[kind], _builders[name] = (name, take_apart), build


def split(value: Any, arrays: list[Array | Deferred], path: str = "the value") -> Any:
    """`value` as JSON data, with its arrays moved to the end of `arrays`. They are not copied."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | Deferred) and value.dtype.kind in _NUMERIC:
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, list):
        return [split(item, arrays, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {"dict": [[split(k, arrays, path), split(v, arrays, f"{path}[{k!r}]")] for k, v in value.items()]}
    torch = sys.modules.get("torch")  # which another thread may be half-way through importing
    if torch and hasattr(torch, "Tensor") and isinstance(value, torch.Tensor):
        tensor = value.detach()
        if tensor.dtype == torch.bfloat16:  # which NumPy lacks
            return {"bfloat16": split(_as_array(tensor.view(torch.int16)), arrays)}
        return {"tensor": split(_as_array(tensor), arrays)}
    for kind in type(value).__mro__:
        if kind in _kinds:
            name, take_apart = _kinds[kind]
            return {name: split(take_apart(value), arrays, path)}
    found = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise UsageError(
        f"{path} is {found}, which cannot be sent or saved without pickle; "
        "use numbers, text, bytes, lists, tuples, sets, dicts, numeric arrays, tensors and Batches"
    )


def join(data: Any, arrays: Sequence[Any]) -> Any:
    """The inverse of `split`. In place of a tensor's array, `arrays` may hold the tensor itself."""
    if isinstance(data, list):
        return [join(item, arrays) for item in data]
    if not isinstance(data, dict):
        return data
    ((name, content),) = data.items()
    return arrays[content] if name == "array" else _builders[name](join(content, arrays))


def encode(value: Any, name: str = "the value") -> list[Buffer]:
    """The parts of one message: the header's length, the JSON header, and each array's memory, aligned."""
    arrays: list[Array | Deferred] = []
    data = split(value, arrays, name)
    header = json.dumps([data, [[array.dtype.str, array.shape] for array in arrays]]).encode()
    parts: list[Buffer] = [struct.pack("<I", len(header)) + header + bytes(-(4 + len(header)) % _ALIGNMENT)]
    for array in arrays:
        parts += [raw_bytes(array).data, bytes(-array.nbytes % _ALIGNMENT)]
    return parts


def decode(message: Buffer) -> Any:
    """The inverse of `encode`. Arrays are views of `message`, writable if that is."""
    try:
        offset = 4 + struct.unpack_from("<I", message)[0]
        data, layouts = json.loads(bytes(message[4:offset]))
        arrays = []
        for name, shape in layouts:
            offset += -offset % _ALIGNMENT
            if not re.fullmatch(f"[<>|][{_NUMERIC}][0-9]+", name) or min(shape, default=0) < 0:
                raise ValueError(f"an array of {name!r} with shape {shape}")
            arrays.append(np.frombuffer(message, np.dtype(name), math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        if offset + -offset % _ALIGNMENT != len(message):
            raise ValueError("its length is not what its header says")
        return join(data, arrays)
    except Exception as error:
        raise DecodeError(f"{type(error).__name__}: {error}") from None


def raw_bytes(array: Array | Deferred) -> NDArray[np.uint8]:
    """The memory of `array` in C order; a view where it is already so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _as_array(tensor: Any) -> Array | Deferred:
    if tensor.is_cpu:
        return np.asarray(tensor.numpy())
    flat = tensor.reshape(-1)
    return Deferred(tensor.shape, lambda part: flat[part].cpu().numpy(), is_gpu_tensor=True)


def _tensor(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    return importlib.import_module("torch").from_numpy(np.require(array, requirements="W"))


_builders.update(dict=dict, tensor=_tensor, bfloat16=lambda array: _tensor(array).view(sys.modules["torch"].bfloat16))
register(tuple, "tuple", list, tuple)
register(set, "set", list, set)
register(frozenset, "frozenset", list, frozenset)
register(deque, "deque", lambda queue: [list(queue), queue.maxlen], lambda parts: deque(*parts))
register(bytes, "bytes", lambda data: np.frombuffer(data, np.uint8), lambda array: array.tobytes())
register(np.generic, "scalar", np.asarray, lambda array: array[()])
register(str, "text", str.__str__, str)  # of subclasses; `str` would give an enum's name, not its value
register(Path, "path", str, Path)
