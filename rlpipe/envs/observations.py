"""Every way in which managers move raw observations, so that a new kind of space changes only this file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces


def allocate(space: spaces.Space[Any], count: int) -> Any:
    """Room for `count` observations. Assigning to `rows[index]` copies one in."""
    return np.empty((count, *(space.shape or ())), space.dtype)


def copy(rows: Any) -> Any:
    return np.array(rows)


def join(parts: Sequence[Any]) -> Any:
    return np.concatenate(parts)


def fits(observation: Any, space: spaces.Space[Any]) -> bool:
    return bool(np.shape(observation) == space.shape)
