"""Datasets with D4RL's columns: a row for each step, in an .npz file, an HDF5 file or a dict of arrays."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rlpipe.data.datasets.base import CHUNK_BYTES, MASKS, NEXT_MASKS, Columns, Dataset, by_path, reading
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require

SUFFIXES = (".npz", ".hdf5", ".h5")

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("next_observations", "timeouts")
_SYNONYMS = {"terminations": "terminals", "truncations": "timeouts", "terminated": "terminals", "truncated": "timeouts"}


class ColumnDataset(Dataset):
    def __init__(self, name: str, source: Path | Mapping[str, Any]) -> None:
        if isinstance(source, Mapping) and isinstance(source.get("rewards"), tuple):  # rows, as `zip` gives them
            source = {path: list(column) if isinstance(column, tuple) else column for path, column in source.items()}
        self.name, self._source = name, source
        with self._opened() as stored:
            used = self._used(stored)
            self.unused = sorted({path.partition("/")[0] for path in stored if path not in used.values()})
            present = {path.partition("/")[0] for path in used}
            if missing := [column for column in _REQUIRED if column not in present]:
                raise UsageError(
                    f"The dataset {name} lacks the column {missing[0]}; it has {', '.join(stored) or 'none'}, and "
                    f"needs {', '.join(_REQUIRED)}, and optionally {' and '.join(_OPTIONAL)}"
                )
            self._check({path: stored[path] for path in used.values()})

    def chunks(self, only: str = "") -> Iterator[Columns]:
        with self._opened() as stored:
            columns = {name: stored[path] for name, path in self._used(stored).items() if name.startswith(only)}
            row_bytes = sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in columns.values())
            size = max(1, CHUNK_BYTES // max(1, row_bytes))
            for start in range(0, self.rows, size):
                chunk, stop = {}, min(start + size, self.rows)
                for name, column in columns.items():
                    with reading(f"rows {start} to {stop - 1} of the column {name} in the dataset {self.name}"):
                        chunk[name] = column[start:stop]
                yield chunk

    def _used(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """Map D4RL's name of each column that is read to its stored path."""
        names = {_SYNONYMS[path]: path for path in stored if path in _SYNONYMS}
        names |= {path: path for path in stored if path not in _SYNONYMS}  # D4RL's own name wins over a synonym
        known = *_REQUIRED, *_OPTIONAL, MASKS, NEXT_MASKS
        return {name: path for name, path in names.items() if name in known or name.partition("/")[0] in known}

    def _check(self, columns: Mapping[str, Any]) -> None:
        for path, column in columns.items():
            if column.dtype.hasobject or not column.shape:
                found = "Python objects, which are never unpickled" if column.dtype.hasobject else "a single value"
                raise UsageError(
                    f"The column {path} of the dataset {self.name} holds {found}; "
                    f"store an array of numbers with a row for each step, and each part of a dict as {path}/KEY"
                )
        longest = max(columns, key=lambda path: columns[path].shape[0])
        self.rows = columns[longest].shape[0]
        for path, column in columns.items():
            if column.shape[0] != self.rows:
                raise UsageError(
                    f"The column {path} of the dataset {self.name} has {column.shape[0]} rows, but {longest} has "
                    f"{self.rows}; give every column a row for each step, and put final observations in "
                    "next_observations"
                )

    @contextmanager
    def _opened(self) -> Iterator[dict[str, Any]]:
        """Open the source, and yield its columns by path. Each has a shape and a dtype, and can be sliced."""
        with ExitStack() as files:
            with reading(f"the dataset {self.name}"):
                if not isinstance(self._source, Path):
                    stored = {path: _as_array(path, value) for path, value in by_path(self._source).items()}
                elif self._source.suffix.lower() == ".npz":
                    archive = files.enter_context(zipfile.ZipFile(self._source))
                    names = [name for name in archive.namelist() if name.endswith(".npy")]
                    stored = {name[:-4]: _NpyColumn(files.enter_context(archive.open(name))) for name in names}
                else:
                    stored = by_path(files.enter_context(require("h5py", "data").File(self._source, "r")))
            yield stored


def _as_array(path: str, value: Any) -> Any:
    try:
        return np.asarray(value)
    except ValueError:
        row = next((row for row, each in enumerate(value) if np.shape(each) != np.shape(value[0])), 0)
        raise UsageError(f"Row {row} of the column {path} has another shape than row 0; make all rows alike") from None
    except (TypeError, RuntimeError) as error:  # a tensor
        raise UsageError(f"The column {path} is not a NumPy array, and cannot become one: {error}") from None


class _NpyColumn:
    """An array in an .npz file, whose slices are read in order. `np.load` would read all of it at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, is_fortran, self.dtype = read_header(file)
        self._whole = self._read(self.shape[::-1]).T if is_fortran and not self.dtype.hasobject else None

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return self._read((rows.stop - rows.start, *self.shape[1:])) if self._whole is None else self._whole[rows]

    def _read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)
