"""`rlpipe.report`: a comparison of runs, in the format that a file's name asks for."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from rlpipe.run.folder import Run
from rlpipe.tools.report.charts import figure
from rlpipe.tools.report.groups import find_runs, read_groups
from rlpipe.tools.report.page import as_html
from rlpipe.tools.report.scores import Comparison, compare
from rlpipe.tools.report.tables import as_csv, as_latex, as_markdown
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

PathLike = str | os.PathLike[str]

_FORMATS: dict[str, Callable[[Comparison], str]] = {
    ".html": as_html,
    ".htm": as_html,
    ".csv": as_csv,
    ".md": as_markdown,
    ".tex": as_latex,
    ".svg": figure,
}


def report(
    runs: PathLike | Run | Sequence[PathLike | Run],
    *,
    out: PathLike | Sequence[PathLike] | None = None,
    metric: str = "eval_return",
) -> list[Path]:
    """Write a report that compares runs, or all runs under a folder such as a sweep's. Return the files written.

    `out` names .html, .csv, .md, .tex or .svg files. By default it is `report.html`, in the folder if one is given.
    `metric` is the one whose last value is a run's score.
    """
    given = [runs] if isinstance(runs, str | os.PathLike | Run) else runs
    paths = [each.path if isinstance(each, Run) else Path(each).expanduser() for each in given]
    if isinstance(out, str | os.PathLike):
        out = [out]
    default = Path(paths[0] if len(paths) == 1 else "", "report.html")
    targets = [Path(name).expanduser() for name in out or [default]]
    for target in targets:
        if target.suffix.lower() not in _FORMATS:
            raise UsageError(f"Cannot write a report to {target}: it should end in .html, .csv, .md, .tex or .svg")
    comparison = compare(read_groups(find_runs(paths)), metric)
    texts = {target: _FORMATS[target.suffix.lower()](comparison) for target in targets}  # so an error writes no file
    for target, text in texts.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, text.encode(errors="replace"))
    return targets
