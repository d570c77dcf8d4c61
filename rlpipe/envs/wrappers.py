"""The wrappers that `env.wrappers` lists."""

import importlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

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
        return make(env, **_lists_as_tuples(make, arguments))
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"The wrapper {name} with {arguments} could not wrap the env: {error}") from error


def _lists_as_tuples(make: Callable[..., Env], arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert a list, which is all that YAML has, where the parameter is annotated as a tuple and not as a list."""
    converted = dict(arguments)
    for name, parameter in inspect.signature(make).parameters.items():
        kinds = re.findall(r"\w+", str(parameter.annotation).lower())
        if isinstance(arguments.get(name), list) and "tuple" in kinds and "list" not in kinds:
            converted[name] = tuple(arguments[name])
    return converted
