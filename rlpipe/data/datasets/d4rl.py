"""Datasets with a row for each step, as in D4RL, and the .npz and HDF5 files that hold them."""

import math
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from rlpipe.data.datasets.base import CHUNK_BYTES, Columns, Dataset, by_path, reading
from rlpipe.data.datasets.columns import Layout, Names, find_columns
from rlpipe.data.datasets.order import check_episodes, check_order, is_id
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require


class ColumnDataset(Dataset):
    """A dataset of named columns, each of which has a shape and a dtype, and can be sliced."""

    def __init__(self, name: str, given: Names, layout: Layout) -> None:
        self.name, self.has_exact_shapes = name, layout == "d4rl"
        self._ends: NDArray[np.bool_] | None = None
        with self._opened() as stored:
            self._found, self.unused = find_columns(stored.keys(), given, layout, name)
            columns = self._columns(stored)
            self.rows = self._length(columns)
            if "episodes" in columns and self.rows:
                with reading(f"the column episodes in the dataset {name}"):
                    self._ends = self._episode_ends(columns["episodes"][0 : self.rows])
            has_next_obs = any(path.startswith("next_observations") for path in columns)
            if layout == "auto" and self.rows and not has_next_obs:
                with reading(f"the dataset {name}"):
                    self._check_order(stored, columns, given)

    def chunks(self, only: str = "") -> Iterator[Columns]:
        with self._opened() as stored:
            columns = self._columns(stored)
            if self._ends is not None:
                columns["episodes"] = self._ends
            columns = {name: column for name, column in columns.items() if name.startswith(only)}
            row_bytes = sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in columns.values())
            size = max(1, CHUNK_BYTES // max(1, row_bytes))
            for start in range(0, self.rows, size):
                chunk, stop = {}, min(start + size, self.rows)
                for name, column in columns.items():
                    with reading(f"rows {start} to {stop - 1} of the column {name} in the dataset {self.name}"):
                        chunk[name] = column[start:stop]
                yield chunk

    @abstractmethod
    def _opened(self) -> AbstractContextManager[Mapping[str, Any]]:
        """Open the source, and yield its columns by their stored names. Only those that are read get looked up."""

    def _columns(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        columns = {}
        for path, names in self._found.items():
            if isinstance(names, str):
                columns[path] = self._checked(names, stored[names])
            else:
                parts = {name: self._checked(name, stored[name]) for name in names}
                for name, part in parts.items():
                    if path != "episodes" and part.dtype.kind not in "biuf" and part.shape[0]:
                        self.fail(name, 0, f"{str(part[0:1][0])!r:.60}; store numbers")
                columns[path] = _Joined(list(parts.values()), self._length(parts))
        return columns

    def _checked(self, name: str, column: Any) -> Any:
        if column.dtype.hasobject or not column.shape:
            found = "Python objects, which are never unpickled" if column.dtype.hasobject else "a single value"
            raise UsageError(
                f"The column {name} of the dataset {self.name} holds {found}; "
                f"store an array of numbers with a row for each step, and each part of a dict as {name}/KEY"
            )
        return column

    def _length(self, columns: Mapping[str, Any]) -> int:
        longest = max(columns, key=lambda path: columns[path].shape[0])
        rows: int = columns[longest].shape[0]
        for path, column in columns.items():
            if column.shape[0] != rows:
                fix = "put final observations in next_observations"
                if "episodes" in (path, longest):
                    fix = "set policy.dataset_columns.episodes to null if that is not each step's episode"
                raise UsageError(
                    f"The column {path} of the dataset {self.name} has {column.shape[0]} rows, but {longest} has "
                    f"{rows}; give every column a row for each step, and {fix}"
                )
        return rows

    def _check_order(self, stored: Mapping[str, Any], columns: Mapping[str, Any], given: Names) -> None:
        flags = [columns[name][0 : self.rows] for name in ("terminals", "timeouts", "dones") if name in columns]
        if any(each.dtype.kind not in "biuf" or each.size != self.rows for each in flags):
            return  # loading the rows reports that
        ends = np.zeros(self.rows, bool)
        for each in flags:
            ends |= each.ravel() != 0
        if self._ends is not None:
            check_episodes(self, ends, self._ends)
            ends |= self._ends
        unread = [name for name in self.unused if name in stored]
        if "episodes" in given:  # the user has said what marks the episodes
            unread = [name for name in unread if not is_id(name)]
        check_order(self, stored, unread, ends)

    def _episode_ends(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        """Flag the last row of each episode, from the episode's id in each row."""
        ids = ids.reshape(len(ids), -1)
        if (missing := (ids != ids).any(1)).any():  # NaN
            self.fail("episodes", int(missing.argmax()), "no value; give every row its episode")
        ends = np.append((ids[1:] != ids[:-1]).any(1), True)
        seen = set()
        for row in np.flatnonzero(np.roll(ends, 1)).tolist():
            if (episode := tuple(ids[row].tolist())) in seen:
                found = f"{', '.join(map(str, episode)):.60} again, after another episode"
                self.fail("episodes", row, f"{found}; give each its own id, and sort by episode and then by time")
            seen.add(episode)
        return ends


class FileDataset(ColumnDataset):
    """An .npz or HDF5 file, of which only a chunk is in memory at a time."""

    def __init__(self, path: Path, given: Names, layout: Layout) -> None:
        self._path = path
        super().__init__(str(path), given, layout)

    @contextmanager
    def _opened(self) -> Iterator[Mapping[str, Any]]:
        with ExitStack() as files:
            with reading(f"the dataset {self.name}"):
                if self._path.suffix.lower() == ".npz":
                    archive = files.enter_context(zipfile.ZipFile(self._path))
                    names = [name for name in archive.namelist() if name.endswith(".npy")]
                    stored = {name[:-4]: _NpyColumn(files.enter_context(archive.open(name))) for name in names}
                else:
                    stored = by_path(files.enter_context(require("h5py", "data").File(self._path, "r")))
            yield stored


class _Joined:
    """Several columns side by side, as one vector in each row."""

    def __init__(self, parts: list[Any], rows: int) -> None:
        self._parts = parts
        self.shape = rows, sum(math.prod(part.shape[1:]) for part in parts)
        self.dtype = parts[0].dtype  # only to estimate a row's size

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return np.hstack([part[rows].reshape(rows.stop - rows.start, -1) for part in self._parts])


class _NpyColumn:
    """An array in an .npz file, whose slices are read as they are needed. `np.load` would read all of it at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, is_fortran, self.dtype = read_header(file)
        self._start = file.tell()
        self._whole = self._read(self.shape[::-1]).T if is_fortran and not self.dtype.hasobject else None

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self._whole is not None:
            return self._whole[rows]
        position = self._start + rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        if position != self._file.tell():  # two of our columns read this one
            self._file.seek(position)
        return self._read((rows.stop - rows.start, *self.shape[1:]))

    def _read(self, shape: tuple[int, ...]) -> NDArray[Any]:
        return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)
