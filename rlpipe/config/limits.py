"""How large a config may be. The limits stop a wrong file before it stalls a run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.utils.errors import UsageError

MAX_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 32

TOO_DEEP = f"sections and lists nest more than {MAX_DEPTH} deep, which is the limit for a config"
TOO_MANY = f"there are more than {MAX_VALUES:,} values, with aliases expanded, which is the limit for a config"
TOO_LONG = f"there are more than {MAX_BYTES:,} characters, with aliases expanded, which is the limit for a config"


def check_limits(config: Mapping[str, Any]) -> None:
    """Reject a config that is too large or too deep. A shared part counts each time, and a cycle is too deep."""
    values = characters = 0
    pending: list[tuple[Any, Any, int]] = [(key, value, 1) for key, value in config.items()]
    while pending:
        top, value, depth = pending.pop()
        values += value.size if isinstance(value, np.ndarray) else 1
        characters += len(value) if isinstance(value, str) else 0
        if isinstance(value, Mapping):
            characters += sum(len(key) for key in value if isinstance(key, str))
            value = list(value.values())
        if isinstance(value, list | tuple):
            pending += [(top, item, depth + 1) for item in value[: MAX_VALUES + 1]]
        if depth > MAX_DEPTH:
            raise UsageError(f"under {top}, {TOO_DEEP}")
        if values > MAX_VALUES:
            raise UsageError(f"under {top}, {TOO_MANY}")
        if characters > MAX_BYTES:
            raise UsageError(f"under {top}, {TOO_LONG}")
