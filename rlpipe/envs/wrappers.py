"""The wrappers that `env.wrappers` lists."""

import importlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rlpipe.envs.blame import raised_at
from rlpipe.utils.errors import UsageError

Env = gymnasium.Env[Any, Any]


def wrapper(entry: str | dict[str, Any]) -> Callable[[Env], Env]:
    """From `Name` in `gymnasium.wrappers` or `module:Name`, alone or mapped to its keyword arguments."""
    given = {entry: None} if isinstance(entry, str) else entry
    if len(given) != 1 or not isinstance(next(iter(given.values())), dict | None):
        raise UsageError(f"env.wrappers has {entry!r}; write a name, or {{FrameStackObservation: {{stack_size: 4}}}}")
    [(name, arguments)] = given.items()
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        found = getattr(importlib.import_module(module or "gymnasium.wrappers"), attribute)
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"env.wrappers names {name}, but {error}; give a class of gymnasium.wrappers, or module:Name"
        ) from None
    return partial(_wrap, name, found, arguments or {})


def _wrap(name: str, make: Callable[..., Env], arguments: dict[str, Any], env: Env) -> Env:
    try:
        return make(env, **_as_annotated(make, arguments))
    except Exception as error:
        problem = f"The wrapper {name} with {arguments} could not wrap the env: {error!r}{raised_at(error)}"
        if any(isinstance(value, list) for value in arguments.values()):
            problem += ". If it needs an array in place of a list, write {__array__: [1, 2], dtype: float32}"
        raise UsageError(problem) from error


def _as_annotated(make: Callable[..., Env], arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a list, which is all that YAML has, where the parameter is annotated as a tuple or an array instead."""
    converted = dict(arguments)
    for name, parameter in inspect.signature(make).parameters.items():
        kinds = re.findall(r"\w+", str(parameter.annotation).lower())
        if not isinstance(arguments.get(name), list) or "list" in kinds:
            continue
        if "ndarray" in kinds and "sequence" not in kinds:  # first, since `NDArray` spells its shape as a tuple
            converted[name] = np.array(arguments[name], np.float32 if "float32" in kinds else None)
        elif "tuple" in kinds:
            converted[name] = tuple(arguments[name])
    return converted
