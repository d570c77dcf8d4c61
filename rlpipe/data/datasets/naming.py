"""The value of `policy.dataset`, and the dataset that it names."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from rlpipe.data.datasets.base import Dataset
from rlpipe.data.datasets.columns import Layout, Names
from rlpipe.data.datasets.csv import CsvDataset
from rlpipe.data.datasets.d4rl import FileDataset
from rlpipe.data.datasets.minari import MinariDataset
from rlpipe.data.datasets.tables import TableDataset, frame_columns, is_frame, read_parquet
from rlpipe.utils.errors import UsageError

ARRAYS = "<arrays>"

_READERS: dict[str, Callable[[Path, Names, Layout], Dataset]] = {
    ".npz": FileDataset,
    ".h5": FileDataset,
    ".hdf5": FileDataset,
    ".csv": CsvDataset,
    ".tsv": CsvDataset,
    ".parquet": read_parquet,
}


class _Arrays(str):
    """The value of `policy.dataset` for a dict of arrays or a DataFrame: `<arrays>`, with the columns attached."""

    columns: Mapping[str, Any]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def dataset_name(source: Any) -> str | None:
    """Normalise a value of `policy.dataset`. A file path becomes absolute, so that it works from any folder."""
    if source is None or isinstance(source, _Arrays):
        return source
    if isinstance(source, Mapping) or is_frame(source):
        name = _Arrays(ARRAYS)
        name.columns = source if isinstance(source, Mapping) else frame_columns(source)
        return name
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"A dataset is a Minari id, a file, a dict of arrays or a pandas DataFrame, not a {type(source).__name__}"
        )
    path = Path(source)
    return str(path.expanduser().absolute()) if path.suffix.lower() in _READERS else os.fspath(source)


def is_minari_id(name: str) -> bool:
    """Whether a value of `policy.dataset` stands for a Minari dataset, the only kind that can name an env."""
    return name != ARRAYS and Path(name).suffix.lower() not in _READERS


def open_dataset(name: str, columns: Names, layout: Layout) -> Dataset:
    """Open a dataset, given `policy.dataset`, `dataset_columns` and `dataset_layout`."""
    path = Path(name)
    if isinstance(name, _Arrays):
        dataset: Dataset = TableDataset(ARRAYS, name.columns, columns, layout)
    elif name == ARRAYS:
        raise UsageError("The dataset was a table in memory, which no file holds; in Python, pass it again as dataset=")
    elif is_minari_id(name):
        dataset = MinariDataset(name)
        if columns:
            raise UsageError(f"{name} is a Minari dataset, whose columns are fixed; remove policy.dataset_columns")
    elif path.is_file():
        dataset = _READERS[path.suffix.lower()](path, columns, layout)
    elif path.is_dir():
        raise UsageError(f"The dataset {name} is a folder; join its parts into one file, in the order of time")
    else:
        raise UsageError(f"There is no dataset file {name}; check the path, or give the new one with --dataset")
    if not dataset.rows:
        raise UsageError(f"The dataset {name} has no rows; record at least one episode")
    return dataset
