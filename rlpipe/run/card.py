"""How a run looks in a notebook: its summary and its learning curves, as HTML that needs no plotting library."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from rlpipe.run.verdict import Verdict
from rlpipe.utils.clock import Clock, clock_of
from rlpipe.utils.numbers import readable

_CURVES = {"episode_return": ("training return", "#56b4e9"), "eval_return": ("evaluation return", "#d55e00")}
_FIGURES = {"best_eval_return": "best evaluation", "wall_seconds": "seconds"}
_LEFT, _TOP, _WIDTH, _HEIGHT = 60, 25, 420, 150
_MOST_POINTS = 400


def run_card(name: str, summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> str:
    clock = clock_of([summary, *rows])
    figures = [f"{clock.unit}s {summary[clock.counter]:,}"] if clock.counter in summary else []
    figures += [f"{label} {readable(summary[key])}" for key, label in _FIGURES.items() if summary.get(key) is not None]
    words = ", ".join([str(summary.get("status", "running or killed")), *figures])
    verdict = Verdict.from_summary(summary)
    below = f"<pre>{escape(str(verdict))}</pre>" if verdict else "<br>"
    return f"<div><b>{escape(name)}</b><br>{escape(words)}{below}{_chart(rows, clock)}</div>"


def _chart(rows: Sequence[Mapping[str, Any]], clock: Clock) -> str:
    points = {name: [(row[clock.counter], row[name]) for row in rows if row.get(name) is not None] for name in _CURVES}
    curves = {name: np.array(each, float) for name, each in points.items() if each}
    if not curves:
        return ""
    steps, values = np.concatenate(list(curves.values())).T
    last, low, high = max(steps.max(), 1), values.min(), values.max()
    parts = [
        f'<path d="M{_LEFT},{_TOP} v{_HEIGHT} h{_WIDTH}" fill="none" stroke="gray"/>',
        _text(_LEFT - 5, _TOP + 4, f"{high:.4g}"),
        _text(_LEFT - 5, _TOP + _HEIGHT + 4, f"{low:.4g}"),
        _text(_LEFT + _WIDTH, _TOP + _HEIGHT + 16, f"{last:,.0f} {clock.unit}s"),
    ]
    for number, (name, curve) in enumerate(curves.items()):
        label, colour = _CURVES[name]
        bins = np.array([each.mean(0) for each in np.array_split(curve, min(len(curve), _MOST_POINTS))])
        x = _LEFT + _WIDTH * bins[:, 0] / last
        y = _TOP + _HEIGHT * (high - bins[:, 1]) / (high - low or 1)
        line = " ".join(f"{a:.0f},{b:.0f}" for a, b in zip([x[0], *x], [y[0], *y], strict=True))  # one point is a dot
        parts.append(
            f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round"/>'
        )
        parts.append(_text(_LEFT + 130 * (number + 1), 12, label, colour))
    size = f'width="{_LEFT + _WIDTH + 10}" height="{_TOP + _HEIGHT + 22}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-size="12" text-anchor="end">{"".join(parts)}</svg>'


def _text(x: int, y: int, text: str, colour: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}">{text}</text>'
