"""`${env:NAME}` in a config: read from the environment, and stored as written."""

import os
import re
from collections.abc import Callable
from typing import Any

from rlpipe.utils.errors import UsageError

REFERENCE = re.compile(r"\$\{env:(\w+)\}")


class FromEnvironment(str):
    """Text with the values of environment variables in it. Files and messages show it as `written`."""

    written: str

    def __repr__(self) -> str:
        return repr(self.written)


def with_variables(value: Any) -> Any:
    """Replace each `${env:NAME}` in text, or in nested dicts and lists, with the variable's value."""
    return _map_texts(_read, value)


def as_written(value: Any) -> Any:
    """The inverse of `with_variables`."""
    return _map_texts(lambda text: text.written if isinstance(text, FromEnvironment) else text, value)


def _read(text: str) -> str:
    if type(text) is not str or not (names := REFERENCE.findall(text)):
        return text
    if unset := [name for name in names if name not in os.environ]:
        raise UsageError(f"the environment variable {unset[0]} is not set; set it, since the config has {text}")
    filled = FromEnvironment(REFERENCE.sub(lambda reference: os.environ[reference[1]], text))
    filled.written = text
    return filled


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to each text in `value`. A container in which nothing changes is returned itself."""
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, dict) and type(value) not in (list, tuple):
        return value
    old = list(dict.values(value) if isinstance(value, dict) else value)
    new = [_map_texts(change, item) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
