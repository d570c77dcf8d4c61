"""Convert a config to the plain data that a file can hold, nested or by dotted key."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

TUPLE = "__tuple__"
"""A config file has no tuples, so in `env.kwargs` and `env.wrappers` it writes one as `{__tuple__: [1, 2]}`."""


def as_data(value: Any, prefix: str = "") -> Any:
    """Convert `value` to types that YAML and JSON support. Any other object becomes its `str`.

    `prefix` is its path in a config. A tuple that goes to an env or a wrapper is marked, to be read back as one.
    """
    if isinstance(value, Mapping):
        return {str(key): as_data(item, f"{prefix}{key}.") for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        items = [as_data(item, f"{prefix}{index}.") for index, item in enumerate(value)]
        is_argument = re.match(r"env\.(kwargs|wrappers)\..", prefix)
        return {TUPLE: items} if is_argument and isinstance(value, tuple) else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested config into a dict by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in with_tuples(dict(config)).items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = as_data(value)
    return flat


def with_tuples(value: Any) -> Any:
    """Replace each `{__tuple__: [...]}` in nested dictionaries and lists with its tuple."""
    if type(value) is list:
        return [with_tuples(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {TUPLE} and isinstance(value[TUPLE], list):
        return tuple(with_tuples(value[TUPLE]))
    return {key: with_tuples(item) for key, item in value.items()}
