"""CSV logs, as programs and spreadsheets save them."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.datasets.columns import Layout, Names, is_known
from rlpipe.data.datasets.tables import TableDataset, refuse_repeated
from rlpipe.utils.errors import UsageError
from rlpipe.utils.lazy import require

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 50
_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_TOTALS = r"(?i)(grand |sub)?(totals?|sum|average|mean):?"


class CsvDataset(TableDataset):
    """A header and a line for each step, in UTF-8. A cell holds a number, a flag or a list such as `[0.5, 2]`."""

    has_dtypes = False

    def __init__(self, path: Path, given: Names, layout: Layout) -> None:
        self._pandas = require("pandas", "data")
        with _reading(path):
            header_line, separator, names = _find_header(path, given)
            refuse_repeated(filter(None, names), f"The dataset {path}")
            cells = _read_cells(path, header_line, separator, len(names))
        _refuse_open_quotes(path, cells, separator)
        self._lines = cells.index.to_numpy()
        columns = {name: cells[number] for number, name in enumerate(names) if name}
        if len(cells) and _ends_with_totals(cells):
            raise UsageError(f"In the dataset {path}, line {self._lines[-1]} holds totals, and not a step; remove it")
        self._cells, self._separator = cells, separator
        self._decimal_marks: dict[str, bool] = {}
        super().__init__(str(path), columns, given, layout)

    def where(self, row: int) -> str:
        return f"line {self._lines[row]}"

    def _refuse_missing(self, path: str, column: Any) -> None:
        self._refuse(path, column, column == "", "fill it in, or remove its episode")

    def _as_array(self, path: str, column: Any) -> NDArray[Any]:
        if column.str.startswith("[").any():
            return self._lists(path, column)
        return self._numbers(path, self._with_decimal_points(path, column))

    def _lists(self, path: str, column: Any) -> NDArray[Any]:
        """Read cells such as `[1.5, 2]` and `[1.5 2. ]`, which is how pandas writes a list and an array."""
        self._refuse(path, column, ~column.str.fullmatch(r"\[[^\[\]]+\]"), "write a flat list of numbers")
        mixes_separators = column.str.contains(r"\d,\d") & column.str.contains(r"[\d,]\s+[^\s\]]")
        self._refuse(path, column, mixes_separators, "in a list, write each number with a decimal point")
        items = column.str.strip("[], ").str.replace(",", " ").str.split()
        lengths = items.str.len()
        self._refuse(path, column, lengths != lengths.iloc[0], f"give it {lengths.iloc[0]} numbers, as the first has")
        return self._numbers(path, items.explode().astype("string")).reshape(len(column), -1)

    def _numbers(self, path: str, cells: Any) -> NDArray[Any]:
        text = cells.str.lower().str.replace("\N{MINUS SIGN}", "-").replace(_FLAGS)
        numbers = self._pandas.to_numeric(text, errors="coerce")
        self._refuse(path, cells, numbers.isna(), "write a plain number, or true or false")
        return np.asarray(numbers, np.float64 if numbers.dtype.kind in "fO" else numbers.dtype.type)

    def _with_decimal_points(self, path: str, column: Any) -> Any:
        """Replace decimal commas. Refuse a comma or a point that may as well separate thousands."""
        fix = "save the file with one decimal mark, and no separator of thousands"
        has_comma, has_point = (column.str.fullmatch(rf"\S?\d*[{mark}]\d+(?:[eE].*)?") for mark in ",.")
        if has_comma.any() and (self._is_decimal_mark(".") or not self._is_decimal_mark(",")):
            self._refuse(path, column, has_comma, f"its comma may not be a decimal mark, so {fix}")
        if self._separator == ";" and has_point.any() and not self._is_decimal_mark("."):
            self._refuse(path, column, has_point, f"its point may not be a decimal mark, so {fix}")
        if has_point.any() and not self._is_decimal_mark(".") and self._is_decimal_mark(","):
            self._refuse(path, column, has_point, f"other numbers have a decimal comma, so {fix}")
        return column.mask(has_comma, column.str.replace(",", "."))

    def _is_decimal_mark(self, mark: str) -> bool:
        """Whether any number in the file has this mark where it cannot separate thousands."""
        if mark not in self._decimal_marks:
            number, thousands = rf"\W?\d*[{mark}]\d+(?:[eE][-+]?\d+)?", rf"\W?[1-9]\d?\d?[{mark}]\d\d\d"
            self._decimal_marks[mark] = any(
                (cells.str.fullmatch(number) & ~cells.str.fullmatch(thousands)).any()
                for _, cells in self._cells.items()
            )
        return self._decimal_marks[mark]

    def _refuse(self, path: str, cells: Any, faults: Any, fix: str) -> None:
        if faults.any():
            place = int(np.argmax(faults.to_numpy(bool)))
            row, cell = int(np.searchsorted(self._lines, cells.index[place])), cells.iloc[place]
            self.fail(path, row, f"{repr(cell) if cell else 'no value':.60}; {fix}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"Cannot read the dataset {path}: {error!s:.300}. Save it as CSV in UTF-8") from None


def _ends_with_totals(cells: Any) -> bool:
    """Whether the last row has a label such as `Total`, in a column where no other row has one."""
    labelled = cells.loc[:, cells.iloc[-1].str.fullmatch(_TOTALS).to_numpy(bool)]
    return any(column.str.fullmatch(_TOTALS).sum() == 1 for _, column in labelled.items())


def _refuse_open_quotes(path: Path, cells: Any, separator: str) -> None:
    """A quotation mark that is not closed puts the lines after it into its cell, where they would be lost."""
    in_a_row = len(cells.columns) - 1
    for _, column in cells.items():
        for line, cell in column[column.str.contains("[\r\n]")].items():
            first, *whole, last = (part.count(separator) for part in cell.splitlines() if part)
            if {first + last, *whole} == {in_a_row}:
                raise UsageError(
                    f"In the dataset {path}, line {line} has a quotation mark that is not closed; remove it"
                )


def _find_header(path: Path, given: Names) -> tuple[int, str, list[str]]:
    """The header's line, separator and names. It has the most known names, or else the most words, of any line."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, _LINES_BEFORE_HEADER))
    best, header = (0, 0), None
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            words = [name for name in names if any(map(str.isalpha, name))]
            if (score := (sum(is_known(word, given) for word in words), len(words))) > best:
                best, header = score, (number, separator, names)
    if header is None:
        raise UsageError(f"The dataset {path} has no header; begin it with a line such as obs_0,action,reward,done")
    return header


def _read_cells(path: Path, header_line: int, separator: str, width: int) -> Any:
    """A DataFrame of the text below the header, indexed by line, without the empty rows."""
    arrow, pandas = require("pyarrow.csv", "data"), require("pandas", "data")
    uneven: list[Any] = []

    def skip(row: Any) -> str:
        uneven.append(row)
        return "skip"

    names = [str(number) for number in range(width)]
    table = arrow.read_csv(
        path,
        arrow.ReadOptions(skip_rows=header_line - 1, column_names=names, use_threads=False),
        arrow.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip
        ),
        arrow.ConvertOptions(column_types=dict.fromkeys(names, "string")),
    )
    for row in uneven:
        if row.text.replace(separator, "").strip():
            raise UsageError(
                f"In the dataset {path}, line {row.number} has {row.actual_columns} cells, but the header has {width}: "
                f"{row.text!r:.80}; remove the line if it is no step, and quote any cell that holds {separator!r}"
            )
    lines = np.setdiff1d(header_line + np.arange(len(table) + len(uneven)), [row.number for row in uneven])
    columns = [pandas.arrays.ArrowStringArray(column) for column in table.columns]
    cells = pandas.DataFrame(dict(enumerate(columns)), lines).iloc[1:].apply(lambda column: column.str.strip())
    return cells[(cells != "").any(axis=1)]
