"""Plot learning curves as SVG. No text from a run enters a chart, so there is nothing here to escape."""

import io
from collections.abc import Sequence

from rlpipe.tools.comparison import Curve, mean_and_interval
from rlpipe.utils.lazy import require

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"
_DASHES = "solid", "dashed", "dotted"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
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


def chart(groups: Sequence[Sequence[Curve]], inches: tuple[float, float]) -> bytes:
    """Plot a line for each group. Several curves are drawn faintly, under their mean and its confidence interval."""
    with require("matplotlib.style", "report").context(["default", _STYLE]):
        figure = require("matplotlib.figure", "report").Figure(inches, layout="constrained")
        axes, bands = figure.subplots(), []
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
        axes.set_xlabel("env steps")
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(require("matplotlib.ticker", "report").EngFormatter(sep=""))
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def _marker(curve: Curve) -> str:
    return "o" if len(curve.steps) == 1 else ""
