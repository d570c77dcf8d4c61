"""A column whose rows repeat, with each distinct row stored once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.utils.arrays import register


class Repeated:
    """Stands in a `Batch` for `values[index]`, such as a team's global state in the rows of all its agents.

    Selecting, flattening and moving rows keep it small. Drawing a minibatch, reading the field by name, and any other
    method give a plain array. `values` and `index` are both arrays or both tensors.
    """

    def __init__(self, values: Any, index: Any) -> None:
        self.values, self.index = values, index

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape, *self.values.shape[1:]

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        parts = rows if isinstance(rows, tuple) else (rows,)
        if len(parts) > self.index.ndim or any(part is Ellipsis for part in parts):
            return self.expanded()[rows]
        index = self.index[rows]
        return Repeated(self.values, index) if index.ndim else self.values[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.expanded(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.expanded(), dtype)

    def expanded(self) -> Any:
        return self.values[self.index]

    def converted(self, convert: Callable[[Any], Any]) -> "Repeated":
        """The same rows, after a conversion between arrays, tensors and devices."""
        return Repeated(convert(self.values), convert(self.index))

    def reshape(self, *shape: Any) -> Any:
        leading = len(shape) - (self.values.ndim - 1)
        if leading < 1 or shape[leading:] != tuple(self.values.shape[1:]):
            return self.expanded().reshape(*shape)
        return Repeated(self.values, self.index.reshape(*shape[:leading]))

    def transpose(self, first: int, second: int) -> "Repeated":
        """Swap two of the leading dimensions of tensors."""
        return Repeated(self.values, self.index.transpose(first, second))

    def index_select(self, dim: int, rows: Any) -> Any:
        return self[rows].expanded() if dim == 0 else self.expanded().index_select(dim, rows)


register(Repeated, "Repeated", lambda column: [column.values, column.index], lambda parts: Repeated(*parts))
