"""Check observations against their space: the form of each before it is stored, and then the values of a batch.

A Box's bounds are not checked, since real envs stray outside them and the network gets such values unchanged.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import holds_tensors
from rlpipe.envs.spaces.records import Array, Space, is_composite, outline, parts, select


class Misfit(Exception):
    """An observation that is not in its space. `row` is its index, if it is one of a batch."""

    def __init__(self, fault: str, space: Space, part: str, row: int | None = None) -> None:
        what = f"an observation whose part {part}" if part else "an observation that"
        super().__init__(f"{what} {fault}, but its space is {space}")
        self.row = row

    def report(self, env: str, step: int) -> str:
        when = f"at step {step}" if step else "at reset"
        return f"{env}, {when}, returned {self}; change the env or its observation_space to make the two agree"


def check_form(space: Space, value: Any, batch: tuple[int, ...] = (), part: str = "") -> None:
    """Raise `Misfit` if storing `value` would broadcast it or change a number. `batch` holds its leading axes."""
    if space.shape is None:
        for _, key, subspace in parts(space):
            try:
                item = value[key]
            except (LookupError, TypeError, ValueError):
                raise Misfit(f"lacks the part {key!r}: {outline(value)}", space, part) from None
            check_form(subspace, item, batch, f"{part}[{key!r}]")
        return
    shape = batch + space.shape
    if holds_tensors(value) and batch:  # its values stay on its device
        if _without_ones(tuple(value.shape)) != _without_ones(shape):
            raise Misfit(f"has shape {tuple(value.shape)} instead of {shape}", space, part)
        return
    array = _numbers(value)
    if array is None:
        raise Misfit(f"is not an array of numbers: {value!r:.80}", space, part)
    if array.shape != shape and _without_ones(array.shape) != _without_ones(shape):
        raise Misfit(f"has shape {array.shape} instead of {shape}: {_brief(array)}", space, part)
    dtype = np.dtype(space.dtype)
    if array.dtype != dtype and dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            changed = array.astype(dtype) != array
        if changed.any():
            row = int(np.argwhere(changed.reshape(shape))[0, 0]) if batch else None
            raise Misfit(f"holds {array[changed][0]}, which {dtype} cannot store", space, part, row)


class ValueCheck:
    """Finds NaN, infinity, and numbers that a discrete space lacks, in rows of the space's `record_type`."""

    def __init__(self, space: Space) -> None:
        self._floats: list[tuple[tuple[str, ...], str, Space]] = []
        self._discrete: list[tuple[tuple[str, ...], str, Space, Any, Any]] = []
        for fields, part, leaf in _leaves(space, (), ""):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                count = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
                self._discrete.append((fields, part, leaf, leaf.start, leaf.start + (count - 1)))
            elif isinstance(leaf, spaces.MultiBinary):
                self._discrete.append((fields, part, leaf, 0, 1))
            elif np.dtype(leaf.dtype).kind == "f":
                self._floats.append((fields, part, leaf))

    def __call__(self, rows: Array, terminal: Array | None = None) -> None:
        """Raise `Misfit`. A `terminal` row may lie outside a discrete space, since no action or target uses it."""
        for fields, part, space in self._floats:
            values = select(rows, fields) if fields else rows
            if np.count_nonzero(np.isfinite(values)) < values.size:
                row = int(np.argwhere(~np.isfinite(values))[0, 0])
                raise Misfit(f"is NaN or infinite: {_brief(values[row])}", space, part, row)
        for fields, part, space, low, high in self._discrete:
            values = select(rows, fields)
            outside = (values < low) | (values > high)
            if np.count_nonzero(outside):
                for row in np.argwhere(outside)[:, 0].tolist():
                    if terminal is None or not terminal[row]:
                        raise Misfit(f"is {_brief(values[row])}", space, part, row)

    def flags(self, rows: Any, like: Callable[[Any], Any], terminal: Any = None) -> Any:
        """Flag the faulty rows of tensors, or return False if the space has no check. `like` uploads a constant."""
        faults = [~select(rows, fields).isfinite() for fields, _, _ in self._floats]
        for fields, _, _, low, high in self._discrete:
            values = select(rows, fields)
            outside = ((values < like(low)) | (values > like(high))).reshape(len(values), -1)
            faults.append(outside if terminal is None else outside & ~terminal[:, None])
        return reduce(or_, [each.reshape(len(each), -1).any(1) for each in faults], False)


def _leaves(space: Space, fields: tuple[str, ...], part: str) -> Iterator[tuple[tuple[str, ...], str, Space]]:
    if is_composite(space):
        for field, key, subspace in parts(space):
            yield from _leaves(subspace, (*fields, field), f"{part}[{key!r}]")
    else:
        yield fields, part, space


def _numbers(value: Any) -> Array | None:
    if value is None or isinstance(value, Mapping | str):
        return None
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "biuf" else array.astype(float)
    except (TypeError, ValueError):
        return None


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop leading axes of length 1: with or without them, the same numbers are stored."""
    return _without_ones(shape[1:]) if shape[:1] == (1,) else shape


def _brief(array: Array) -> str:
    return np.array2string(np.ravel(array) if np.ndim(array) else np.asarray(array), threshold=16)
