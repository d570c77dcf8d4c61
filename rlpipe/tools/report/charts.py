"""Plot learning curves as SVG."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlpipe.tools.report.groups import Curve, mean_and_interval, step_axis
from rlpipe.tools.report.scores import Comparison
from rlpipe.utils.lazy import require
from rlpipe.utils.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"
_DASHES = "solid", "dashed", "dotted"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#ececec",
}


def line_style(group: int) -> tuple[str, str]:
    """The colour and dash style of a group, in names that both CSS and matplotlib accept."""
    return _COLOURS[group % len(_COLOURS)], _DASHES[group // len(_COLOURS) % len(_DASHES)]


def chart(groups: Sequence[Sequence[Curve]], inches: tuple[float, float], across: str = "env steps") -> bytes:
    with _figure(inches) as drawing:
        _plot(drawing.subplots(), groups, across)
        return _as_svg(drawing)


def figure(comparison: Comparison) -> str:
    """Plot the metric against steps and against time, with a legend, as an SVG figure for a paper."""
    metric, groups, count = comparison.metric, comparison.groups, len(comparison.groups)
    by_step = [[run.curves[metric] for run in group if metric in run.curves] for group in groups]
    by_time = [[run.by_time[metric] for run in group if metric in run.by_time] for group in groups]
    with _figure((9, 3.2 + 0.2 * count)) as drawing:
        left, right = drawing.subplots(1, 2)
        _plot(left, by_step, step_axis(groups))
        _plot(right, by_time, "seconds")
        for axes in (left, right):
            axes.set_ylabel(printable(metric))
        line = require("matplotlib.lines", "report").Line2D
        keys = [line([], [], color=colour, linestyle=dashes) for colour, dashes in map(line_style, range(count))]
        labels = [f" {printable(row.label)}" for row in comparison.rows]  # matplotlib skips labels that start with _
        drawing.legend(keys, labels, loc="outside lower center", frameon=False)
        return _as_svg(drawing).decode()


@contextmanager
def _figure(inches: tuple[float, float]) -> Iterator[Any]:
    with require("matplotlib.style", "report").context(["default", _STYLE]):
        yield require("matplotlib.figure", "report").Figure(inches, layout="constrained")


def _as_svg(drawing: Any) -> bytes:
    svg = io.BytesIO()
    drawing.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _plot(axes: Any, groups: Sequence[Sequence[Curve]], across: str) -> None:
    """Plot a line for each group. Several curves are drawn faintly, under their mean and its confidence interval."""
    bands = []
    for number, curves in enumerate(groups):
        colour, dashes = line_style(number)
        bold = list(curves)
        if len(curves) > 1:
            for curve in curves:
                axes.plot(*curve, color=colour, linewidth=0.7, alpha=0.4, marker=_marker(curve))
            mean, half = mean_and_interval(curves)
            bold = [mean]
            bands.append((mean.steps, mean.values - half, mean.values + half, colour))
        for curve in bold:
            axes.plot(*curve, color=colour, linestyle=dashes, linewidth=1.7, marker=_marker(curve), zorder=3)
    axes.set_ylim(axes.get_ylim())  # fix the limits first: a wide band from few seeds would flatten the curves
    for *band, colour in bands:
        axes.fill_between(*band, color=colour, alpha=0.13, linewidth=0)
    axes.set_xlim(left=0)
    axes.set_xlabel(across)
    axes.locator_params(nbins=5)
    if across != "seconds":
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "report").EngFormatter(sep=""))


def _marker(curve: Curve) -> str:
    return "o" if len(curve.steps) == 1 else ""
