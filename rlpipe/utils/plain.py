"""Convert a config to the plain data that a file can hold, nested or by dotted key."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.utils.errors import UsageError
from rlpipe.utils.variables import FromEnvironment

TUPLE, ARRAY, PATH = "__tuple__", "__array__", "__path__"
"""In `env.kwargs` and `env.wrappers`, a config file has `{__tuple__: [1, 2]}`, `{__array__: [1, 2], dtype: int64}`
and `{__path__: maps/a.txt}` for the types that it lacks."""


def as_data(value: Any, prefix: str = "") -> Any:
    """Convert `value` to types that YAML and JSON support. Any other object becomes its `str`.

    `prefix` is its path in a config. A tuple, array or path that goes to an env or a wrapper is marked, to be read
    back as one.
    """
    if isinstance(value, Mapping):
        return {str(key): as_data(item, f"{prefix}{key}.") for key, item in value.items()}
    is_argument = re.match(r"env\.(kwargs|wrappers)\..", prefix)
    if is_argument and isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {ARRAY: value.tolist(), "dtype": value.dtype.name}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        items = [as_data(item, f"{prefix}{index}.") for index, item in enumerate(value)]
        return {TUPLE: items} if is_argument and isinstance(value, tuple) else items
    if isinstance(value, os.PathLike):
        return {PATH: os.fspath(value)} if is_argument else os.fspath(value)
    if isinstance(value, FromEnvironment):
        return value.written
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested config into a dict by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in with_types(dict(config)).items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = as_data(value)
    return flat


def with_types(value: Any) -> Any:
    """Build the tuples, arrays and paths that `as_data` marked. A NumPy scalar becomes Python's, as in a file."""
    if type(value) in (list, tuple):
        return type(value)(with_types(item) for item in value)
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if not isinstance(value, dict):
        return value
    items = {key: with_types(item) for key, item in value.items()}
    if items.keys() == {TUPLE} and isinstance(items[TUPLE], list):
        return tuple(items[TUPLE])
    if items.keys() == {PATH} and isinstance(items[PATH], str):
        return Path(items[PATH])
    if items.keys() == {ARRAY, "dtype"}:
        return _array(items[ARRAY], items["dtype"])
    return items


def refuse_unstorable(value: Any, key: str) -> None:
    """Raise `UsageError` for an argument of an env or a wrapper that a config file would not give back as it is."""
    if type(value) is dict and all(type(name) is str for name in value):
        for name in value:
            refuse_unstorable(value[name], f"{key}.{name}")
    elif type(value) in (list, tuple):
        for index, item in enumerate(value):
            refuse_unstorable(item, f"{key}.{index}")
    elif not _is_storable(value):
        raise UsageError(
            f"{key} is {value!r:.80}, which config.yaml cannot hold, so an evaluation or a resume would get another "
            "env. Use numbers, text, paths, arrays of numbers, and lists, tuples or dicts by name of those; "
            "or pass it in env=functools.partial(...)"
        )


def _is_storable(value: object) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and np.shape(value.tolist()) == value.shape
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Path | FromEnvironment)


def _array(values: Any, dtype: Any) -> Any:
    with suppress(TypeError, ValueError, OverflowError):
        if np.dtype(dtype).kind in "biuf":
            return np.array(values, dtype)
    raise UsageError(f"{ARRAY} takes numbers and their dtype, as in {{{ARRAY}: [1, 2], dtype: float32}}")
