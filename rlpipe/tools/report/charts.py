"""Plot learning curves as SVG."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlpipe.run.verdict import BASELINE, RANDOM
from rlpipe.tools.report.groups import Curve, Groups, mean_and_interval, repeats_a_seed, step_axis
from rlpipe.tools.report.scores import Comparison, task_of
from rlpipe.tools.report.statistics import FEWEST_RUNS
from rlpipe.utils.lazy import require
from rlpipe.utils.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"
_DASHES = "solid", "dashed", "dotted"
_RETURNS = "eval_return", "episode_return"
_REFERENCES = {RANDOM: ":", BASELINE: "--"}
_FLATTENING = 50  # how many times the others' size a curve must have for a log axis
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


def chart(groups: Groups, metric: str, inches: tuple[float, float], by_time: bool) -> bytes:
    with _figure(inches) as drawing:
        _plot(drawing.subplots(), groups, metric, by_time)
        return _as_svg(drawing)


def figure(comparison: Comparison) -> str:
    """Plot the metric against steps and against time, with a legend, as an SVG figure for a paper."""
    metric, groups, count = comparison.metric, comparison.groups, len(comparison.groups)
    with _figure((9, 3.2 + 0.2 * count)) as drawing:
        left, right = drawing.subplots(1, 2)
        _plot(left, groups, metric, by_time=False)
        _plot(right, groups, metric, by_time=True)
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


def _plot(axes: Any, groups: Groups, metric: str, by_time: bool) -> None:
    """Plot a line for each group. Several curves are drawn faintly, under their mean and its confidence interval."""
    bands = []
    drawn: list[Curve] = []
    for number, group in enumerate(groups):
        runs = [run for run in group if metric in run.curves]
        curves = [(run.by_time if by_time else run.curves)[metric] for run in runs]
        drawn += curves
        colour, dashes = line_style(number)
        bold = list(curves)
        if len(curves) > 1:
            for curve in curves:
                axes.plot(*curve, color=colour, linewidth=0.7, alpha=0.4, marker=_marker(curve))
            mean, half = mean_and_interval(curves)
            bold = [mean]
            if len(runs) >= FEWEST_RUNS and not repeats_a_seed(runs):
                bands.append((mean.steps, mean.values - half, mean.values + half, colour))
        for curve in bold:
            axes.plot(*curve, color=colour, linestyle=dashes, linewidth=1.7, marker=_marker(curve), zorder=3)
    references = _references(groups) if metric in _RETURNS else []
    _choose_scale(axes, drawn, [level for _, level, _ in references])
    for name, level, colour in references:
        axes.axhline(level, color=colour, linestyle=_REFERENCES[name], linewidth=1)
        where = {"xycoords": ("axes fraction", "data"), "xytext": (-2, 2), "textcoords": "offset points"}
        axes.annotate(name, (1 if name == RANDOM else 0.2, level), ha="right", color=colour, fontsize=8, **where)
    axes.set_ylim(axes.get_ylim())  # fix the limits first: a wide band from few seeds would flatten the curves
    for *band, colour in bands:
        axes.fill_between(*band, color=colour, alpha=0.13, linewidth=0)
    axes.set_xlim(left=0)
    axes.set_xlabel("seconds" if by_time else step_axis(groups))
    axes.locator_params("both" if axes.get_yscale() == "linear" else "x", nbins=5)
    if not by_time:
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "report").EngFormatter(sep=""))


def _references(groups: Groups) -> list[tuple[str, float, str]]:
    """The name, mean return and colour of random play and of any baseline, once for each task."""
    levels: dict[tuple[str, str, object], list[float]] = {}
    first_groups: dict[str, int] = {}
    for number, group in enumerate(groups):
        first_groups.setdefault(task := task_of(group[0]), number)
        for run in group:
            for name in filter(run.scores.__contains__, _REFERENCES):
                levels.setdefault((task, name, run.baseline if name == BASELINE else None), []).append(run.scores[name])
    return [
        (name, float(np.mean(each)), line_style(first_groups[task])[0] if len(first_groups) > 1 else "#666666")
        for (task, name, _), each in levels.items()
    ]


def _choose_scale(axes: Any, curves: list[Curve], levels: list[float]) -> None:
    """Use a log axis if one curve, or a part of one, is so large that a linear axis would flatten the rest."""
    sizes = [size for curve in curves if (size := np.median(np.abs(curve.values)))]
    values = np.concatenate([levels, *(curve.values for curve in curves)])
    if not sizes or np.abs(values).max() < _FLATTENING * min(sizes):
        return
    if values.min() > 0:
        axes.set_yscale("log")
    else:
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(min(sizes))))
    axes.yaxis.get_major_locator().set_params(numticks=7)
    axes.yaxis.set_major_formatter("{x:g}")  # the default is math text, which is off
    axes.minorticks_off()


def _marker(curve: Curve) -> str:
    return "o" if len(curve.steps) == 1 else ""
