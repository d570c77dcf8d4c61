"""Datasets that are in memory as a whole: a dict of arrays, a pandas DataFrame or a Parquet file."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.datasets.base import by_path, reading
from rlpipe.data.datasets.columns import Layout, Names, as_list
from rlpipe.data.datasets.d4rl import ColumnDataset
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require


class TableDataset(ColumnDataset):
    """Columns as arrays, tensors, lists or pandas Series, in dicts that may be nested."""

    def __init__(self, name: str, columns: Mapping[str, Any], given: Names, layout: Layout) -> None:
        if all(isinstance(column, tuple) for column in columns.values()) or isinstance(columns.get("rewards"), tuple):
            columns = {path: list(x) if isinstance(x, tuple) else x for path, x in columns.items()}  # as `zip` gives
        stored = by_path(columns)
        self._arrays = _Converted(stored, lambda path: self._converted(path, stored[path]))
        super().__init__(name, given, layout)

    def _opened(self) -> AbstractContextManager[Mapping[str, Any]]:
        return nullcontext(self._arrays)

    def _converted(self, path: str, column: Any) -> NDArray[Any]:
        if not any(path in as_list(names) for names in self._found.values()):
            return _as_labels(column)  # only the order of the rows is checked against it
        self._refuse_missing(path, column)
        return _as_labels(column) if path in as_list(self._found.get("episodes")) else self._as_array(path, column)

    def _as_array(self, path: str, column: Any) -> NDArray[Any]:
        try:
            array = np.asarray(column)
            if array.dtype.hasobject and array.ndim:  # such as a Series of arrays
                self._refuse_missing(path, column := array.tolist())
                array = np.asarray(column)
        except ValueError:
            row = next((row for row, each in enumerate(column) if np.shape(each) != np.shape(column[0])), 0)
            raise UsageError(
                f"Row {row} of the column {path} has another shape than row 0; make all rows alike"
            ) from None
        except (TypeError, RuntimeError) as error:  # a tensor
            raise UsageError(f"The column {path} is not a NumPy array, and cannot become one: {error}") from None
        return array

    def _refuse_missing(self, path: str, column: Any) -> None:
        """`np.asarray` would uncover the values under a mask."""
        if isinstance(column, list | tuple) or np.ma.is_masked(column):
            for row, each in enumerate(column):
                if each is None or np.ma.is_masked(each):
                    self.fail(path, row, "a missing or masked value; fill it in, or remove its episode")


class _Converted(Mapping[str, NDArray[Any]]):
    """Converts each column when it is first looked up, so that one which is not read may hold anything."""

    def __init__(self, names: Mapping[str, Any], convert: Callable[[str], NDArray[Any]]) -> None:
        self._names, self._convert = names, cache(convert)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._convert(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _as_labels(column: Any) -> NDArray[Any]:
    """Convert a column of ids or times. Objects, such as dates and UUIDs, become their text."""
    with suppress(ValueError, TypeError, RuntimeError):  # rows of unequal shapes, or a tensor that NumPy cannot read
        if not (array := np.asarray(column)).dtype.hasobject:
            return array
    return np.array([str(each) for each in column] if isinstance(column, Iterable) else [])


def is_frame(source: object) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def frame_columns(frame: Any) -> dict[str, Any]:
    """A DataFrame's columns and the named levels of its index. A column of dicts becomes a dict of columns."""
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame])
    names = ["/".join(map(str, name)).rstrip("/") if isinstance(name, tuple) else str(name) for name in frame]
    refuse_repeated(names, "The table")
    return {name: _series_values(series) for name, (_, series) in zip(names, frame.items(), strict=True)}


def _series_values(series: Any) -> Any:
    if not (values := series.to_numpy()).dtype.hasobject:
        return values
    cells = series.to_numpy(object, na_value=None).tolist()
    if cells and all(isinstance(cell, dict) for cell in cells):
        return frame_columns(sys.modules["pandas"].DataFrame(cells))
    if cells and all(isinstance(cell, Decimal) for cell in cells):  # as databases export numbers
        return np.array(cells, np.float64)
    return cells


def read_parquet(path: Path, given: Names, layout: Layout) -> TableDataset:
    pandas, _ = require("pandas", "data"), require("pyarrow", "data")
    with reading(f"the dataset {path}"):
        frame = pandas.read_parquet(path, engine="pyarrow")
    return TableDataset(str(path), frame_columns(frame), given, layout)


def refuse_repeated(names: Iterable[str], table: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{table} has {count} columns named {name!r:.60}; give each its own name")
