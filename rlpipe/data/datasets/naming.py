"""The value of `policy.dataset`, and the dataset that it names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from rlpipe.data.datasets.base import Dataset
from rlpipe.data.datasets.d4rl import SUFFIXES, ColumnDataset
from rlpipe.data.datasets.minari import MinariDataset
from rlpipe.utils.errors import UsageError

ARRAYS = "<arrays>"


class _Arrays(str):
    """The value of `policy.dataset` for a dict of arrays: the text `<arrays>`, with the arrays attached."""

    columns: Mapping[str, Any]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def dataset_name(source: Any) -> str | None:
    """Normalise a value of `policy.dataset`. A file path becomes absolute, so that it works from any folder."""
    if source is None or isinstance(source, _Arrays):
        return source
    if isinstance(source, Mapping):
        name = _Arrays(ARRAYS)
        name.columns = source
        return name
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"A dataset is a Minari id, a file or a dict of arrays, not a {type(source).__name__}")
    path = Path(source)
    return str(path.expanduser().absolute()) if path.suffix.lower() in SUFFIXES else os.fspath(source)


def open_dataset(name: str) -> Dataset:
    if isinstance(name, _Arrays):
        dataset: Dataset = ColumnDataset(ARRAYS, name.columns)
    elif name == ARRAYS:
        raise UsageError("The dataset was a dict of arrays, which no file holds; in Python, pass it again as dataset=")
    elif Path(name).suffix.lower() not in SUFFIXES:
        dataset = MinariDataset(name)
    elif Path(name).is_file():
        dataset = ColumnDataset(name, Path(name))
    else:
        raise UsageError(f"There is no dataset file {name}; check the path, or give the new one with --dataset")
    if not dataset.rows:
        raise UsageError(f"The dataset {name} has no rows; record at least one episode")
    return dataset
