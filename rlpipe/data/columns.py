"""Columns of experience, each a NumPy array or a tensor on some device. Row numbers are always NumPy's."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.batch import Batch, holds_tensors, to_arrays, tree_map

Rows = NDArray[np.int64]


def like(column: Any, values: Any) -> Any:
    """Convert `values` to match `column`: a NumPy array, or a tensor on its device."""
    if type(column) is np.ndarray:
        return values if type(values) is np.ndarray else to_arrays(values)
    return sys.modules["torch"].as_tensor(values).to(column.device, non_blocking=not holds_tensors(values))


def take(column: Any, rows: Any) -> Any:
    return column.take(rows, axis=0) if type(column) is np.ndarray else column[like(column, rows)]


def put(column: Any, rows: Any, values: Any) -> None:
    if type(column) is np.ndarray:
        column[rows] = values
    else:
        column[like(column, rows)] = like(column, values).to(column.dtype)


def with_rows(old: Any, new: Any, rows: Any) -> Any:
    """A copy of `old`, which is an array, a tensor or a `Batch`, with these rows of `new`."""
    mixed = tree_map(lambda each: each.clone() if holds_tensors(each) else each.copy(), old)
    tree_map(lambda into, source: put(into, np.asarray(rows), source[rows]), mixed, new)
    return mixed


def zeros(count: int, example: Any) -> Any:
    """A column of `count` rows like `example`. On the host, its memory is taken only as it is written."""
    if not holds_tensors(example):
        return np.zeros((count, *example.shape), example.dtype)
    if example.is_cpu:
        return like(example, np.zeros((count, *example.shape), to_arrays(example).dtype))
    return example.new_zeros((count, *example.shape))


def count_transitions(rollout: Batch, agents: int = 1) -> int:
    """The env steps of a `[steps, envs * agents]` rollout, less those that only reset an env."""
    if "valid" in rollout and agents == 1:  # a team has no such steps
        return int(rollout.valid.sum())
    return math.prod(np.shape(rollout.get("reward", ()))) // agents


class Rollout:
    """`[steps, envs, ...]` columns that are allocated at the first step, and then written in place."""

    def __init__(self, steps: int) -> None:
        self._steps, self._written = steps, 0
        self._columns: dict[str, Any] = {}

    @property
    def batch(self) -> Batch:
        return Batch(self._columns)

    def add(self, step: Mapping[str, Any]) -> None:
        columns, at = self._columns, self._written
        if not at:
            for name, value in step.items():
                columns[name] = value.map(self._allocate) if isinstance(value, Batch) else self._allocate(value)
        if step.keys() != columns.keys():
            raise ValueError(f"These steps have different fields: {list(columns)} and {list(step)}")
        for name, value in step.items():
            if type(value) is Batch:
                tree_map(lambda column, part: column.__setitem__(at, part), columns[name], value)
            else:
                columns[name][at] = value
        self._written += 1

    def _allocate(self, value: Any) -> Any:
        shape = self._steps, *value.shape
        return np.empty(shape, value.dtype) if type(value) is np.ndarray else value.new_empty(shape)
