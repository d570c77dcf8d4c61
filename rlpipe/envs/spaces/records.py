"""Store observations and actions of any supported space as the rows (records) of one NumPy array.

A Dict or Tuple becomes a structured dtype, whose fields are named by position. So managers copy, join, index
and send observations and actions without caring what is in them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Array = NDArray[Any]
Space = spaces.Space[Any]


def is_composite(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def parts(space: Space) -> list[tuple[str, Any, Space]]:
    """List `(record field, key, subspace)` for each part of a Dict or Tuple space."""
    pairs = space.items() if isinstance(space, spaces.Dict) else enumerate(space)  # type: ignore[arg-type]
    return [(str(position), key, part) for position, (key, part) in enumerate(pairs)]


def select(rows: Any, fields: tuple[str, ...]) -> Any:
    """Index nested rows by each of `fields` in turn."""
    for field in fields:
        rows = rows[field]
    return rows


def record_type(space: Space) -> np.dtype[Any]:
    if is_composite(space):
        return np.dtype([(field, record_type(part)) for field, _, part in parts(space)], align=True)
    return np.dtype((space.dtype, space.shape))


def fits(space: Space, value: Any) -> bool:
    """Whether `value` has the structure and the shapes of the space."""
    if not is_composite(space):
        return not isinstance(value, Mapping | str) and np.shape(value) == space.shape
    try:
        return all(fits(part, value[key]) for _, key, part in parts(space))
    except (LookupError, TypeError, ValueError):
        return False


def pack(space: Space, value: Any) -> Any:
    """Convert one value so that it can be assigned to a row of `record_type(space)`."""
    if is_composite(space):
        return tuple(pack(part, value[key]) for _, key, part in parts(space))
    return value if np.shape(value) == space.shape else np.reshape(value, space.shape)  # axes of length 1 may differ


def pack_batch(space: Space, values: Any, count: int) -> Array:
    """Copy the batched values of a Gymnasium vector env into an array of rows."""
    rows = np.empty(count, record_type(space))
    if is_composite(space):
        for field, key, part in parts(space):
            rows[field] = pack_batch(part, values[key], count)
    else:
        rows[...] = values
    return rows


def unpack(space: Space, record: Any) -> Any:
    """Convert a row to the value that an env takes, or an array of rows to the batch that a vector env takes."""
    if not is_composite(space):
        return np.array(record) if isinstance(space, spaces.Box) or np.ndim(record) else record
    values = {key: unpack(part, record[field]) for field, key, part in parts(space)}
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def outline(value: Any) -> str:
    """Describe the structure and shapes of a value, for an error message."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {outline(part)}" for key, part in value.items()) + "}"
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        return "(" + ", ".join(map(outline, value)) + ")"
    return f"shape {np.shape(value)}"
