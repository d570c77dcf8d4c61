"""A comparison's tables as text, CSV, Markdown and LaTeX, with the user's text escaped for each."""

import csv
import io
import math
import re
from typing import NamedTuple

from rlpipe.tools.report.groups import differing_keys, setting_text
from rlpipe.tools.report.scores import Comparison, Row
from rlpipe.utils.terminal import printable

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "*": "{*}", "-": "{-}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


class Table(NamedTuple):
    title: str
    heads: list[str]
    rows: list[list[str]]


def tables_of(comparison: Comparison) -> list[Table]:
    def scores(title: str, rows: list[Row]) -> Table:
        table = Table(title, ["Group", "Runs", "Mean", "IQM", "95% interval", "Flags"], list(map(_cells, rows)))
        return table if any(row.flags for row in rows) else Table(title, table.heads[:-1], [x[:-1] for x in table.rows])

    pairs = [
        [x.better, x.worse, f"{x.probability:.2f}", f"{x.low:.2f} to {x.high:.2f}"] for x in comparison.improvements
    ]
    tables = [
        scores(f"Final {comparison.metric}", comparison.rows),
        scores("Over tasks, each scaled from its worst run to its best", comparison.overall),
        Table("Probability of improvement", ["A run of", "beats a run of", "Probability", "95% interval"], pairs),
    ]
    return [table for table in tables if table.rows]


def as_text(comparison: Comparison) -> str:
    blocks = []
    for title, heads, cells in tables_of(comparison):
        rows = [list(map(_one_line, row)) for row in cells]
        widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
        blocks.append("\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in (heads, *rows))]))
    return "\n\n".join(blocks)


def as_markdown(comparison: Comparison) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(cell))

    blocks = []
    for title, heads, rows in tables_of(comparison):
        lines = [f"| {' | '.join(map(text, row))} |" for row in (heads, ["---"] * len(heads), *rows)]
        blocks.append("\n".join([f"## {text(title)}", "", *lines, ""]))
    return "\n".join(blocks)


def as_latex(comparison: Comparison) -> str:
    """The tables as LaTeX that needs no extra package."""

    def text(cell: str) -> str:
        return _one_line(cell).translate(str.maketrans(_LATEX))

    blocks = []
    for title, heads, rows in tables_of(comparison):
        first, *rest = (" & ".join(map(text, row)) + r" \\" for row in (heads, *rows))
        opening = [r"\begin{table}", rf"\caption{{{text(title)}}}", rf"\begin{{tabular}}{{{'l' * len(heads)}}}"]
        closing = [r"\end{tabular}", r"\end{table}", ""]
        blocks.append("\n".join([*opening, r"\hline", first, r"\hline", *rest, r"\hline", *closing]))
    return "\n".join(blocks)


def as_csv(comparison: Comparison) -> str:
    keys, file = differing_keys(comparison.groups), io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*map(_no_formula, keys), "runs", "mean", "iqm", "low", "high", "flags"])
    for group, row in zip(comparison.groups, comparison.rows, strict=True):
        settings = [_no_formula(setting_text(group[0], key)) for key in keys]
        writer.writerow([*settings, row.runs, *row.figures, _no_formula("; ".join(row.flags))])
    return file.getvalue()


def _cells(row: Row) -> list[str]:
    figures = row.figures
    size = max((abs(each) for each in figures if each), default=1)
    decimals = min(12, max(1, 2 - math.floor(math.log10(size))))
    mean, iqm, low, high = ("" if each is None else f"{each:,.{decimals}f}" for each in figures)
    return [row.label, str(row.runs), mean, iqm, f"{low} to {high}" if low else "", "; ".join(row.flags)]


def _one_line(text: str) -> str:
    """Replace each stretch of white space by one space, and spell out any other control character."""
    return printable(" ".join(text.split()))


def _no_formula(text: str) -> str:
    """Spell out control characters, and put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text).replace("\n", r"\x0a").replace("\t", r"\x09")
    is_number = re.fullmatch(r"-[0-9.]+(e[-+]?[0-9]+)?", text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) and not is_number else text
