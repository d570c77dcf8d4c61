"""A self-contained HTML report on one or more runs. It needs no JavaScript, network or other file."""

import base64
import html
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rlpipe.run.verdict import BASELINE, BEST, FINAL, RANDOM, Finding
from rlpipe.tools.report.charts import chart, line_style
from rlpipe.tools.report.groups import SPEEDS, Groups, Record, differing_keys, setting_text
from rlpipe.tools.report.scores import Comparison
from rlpipe.tools.report.tables import tables_of
from rlpipe.utils.numbers import readable
from rlpipe.utils.terminal import printable

_RETURNS = {"eval_return": "Evaluation return", "episode_return": "Training return"}
_EPISODES = "episode_length", "eval_length", "eval_return_std"
_PLUS_MINUS = "\N{NO-BREAK SPACE}\N{PLUS-MINUS SIGN}\N{NO-BREAK SPACE}"

_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem } h2 { font-size: 1.15rem; margin: 2rem 0 .6rem } p { color: #555 }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem 1.6rem .2rem 0; border-bottom: 1px solid #e4e4e4 }
.charts { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(var(--least), 100%), 1fr)) }
figure { margin: 0; min-width: 0 } figcaption { font-weight: 600 } img { width: 100% }
.legend { position: sticky; top: 0; background: #fff; padding: .4rem 0; margin-top: 2rem; font-weight: 600;
  display: flex; flex-wrap: wrap; gap: 0 1.5rem }
.line { display: inline-block; width: 1.4rem; margin-right: .4rem; vertical-align: middle }
.finding { border-left: 3px solid #d55e00; padding-left: .8rem; color: #222 } code { white-space: nowrap }
.bar { display: inline-block; height: .7rem; margin-right: .4rem }
"""


class Html(str):
    """Text that is already markup. `_tag` escapes everything else."""


def as_html(comparison: Comparison) -> str:
    groups = comparison.groups
    runs, differing = [run for group in groups for run in group], differing_keys(groups)
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    labels = [_tag("span", _line(number), row.label) for number, row in enumerate(comparison.rows)]
    metrics = list(dict.fromkeys(name for run in runs for name in run.curves))
    infos = [name for name in metrics if name.startswith(("episode_info/", "eval_info/"))]
    losses = [name for name in metrics if name not in (*_RETURNS, *_EPISODES, *infos, *SPEEDS.values())]
    changes = [[key, *(setting_text(group[0], key) for group in groups)] for key in differing]
    common = [[key, setting_text(runs[0], key)] for key in runs[0].settings if key not in differing]
    note = (
        "A bold line is the mean of a group's seeds, as far as all of them have run. With five seeds or more, the band "
        "is its 95% confidence interval at each step (Student's t). Faint lines are single runs."
    )
    curves = [
        _tag("div", *labels, class_="legend") if len(runs) > 1 else "",
        _tag("p", note) if len(runs) > len(groups) else "",
        _section("Learning curves", _charts(groups, _RETURNS, large=True) or _tag("p", "No episode has ended yet.")),
        _section("Learning curves by time", _charts(groups, _RETURNS, large=True, by_time=True)),
        _section("From the env's info", _charts(groups, infos)),
        _section("Losses and other training metrics", _charts(groups, losses)),
        _section("Episodes", _charts(groups, _EPISODES)),
        _section("Speed", _charts(groups, SPEEDS.values(), large=True)),
    ]
    body = [
        _tag("h1", title),
        _section("Verdict", _verdicts(groups)),
        _section("Constraints", _constraints(runs)),
        *(_section(each.title, _table(each.heads, each.rows)) for each in tables_of(comparison) if len(runs) > 1),
        _section("Runs" if len(runs) > 1 else "Run", _outcomes(groups)),
        _tag("div", *curves),
        _section("Time per middleware", _times(groups, labels)),
        _section("Settings that differ", _table(["Setting", *labels], changes)),
        _section("Settings in common" if differing else "Config", _table(["Setting", "Value"], common)),
    ]
    head = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    head = _tag("head", head, _tag("title", f"rlpipe: {title}"), _tag("style", Html(_CSS)))
    return f"<!doctype html>\n{_tag('html', head, _tag('body', *body), lang='en')}\n"


def _line(number: int) -> Html:
    colour, dashes = line_style(number)
    return _tag("span", class_="line", style=f"border-top: 3px {dashes} {colour}")


def _verdicts(groups: Groups) -> Html:
    """Each run's scores beside random play and any baseline, and then the findings."""
    judged = [(number, run, run.verdict) for number, group in enumerate(groups) for run in group if run.verdict]
    names = [name for name in (FINAL, BEST, BASELINE, RANDOM) if any(name in run.scores for _, run, _ in judged)]
    rows = []
    findings: dict[tuple[int, str], tuple[str, Finding]] = {}
    for number, run, verdict in judged:
        cells = {
            each.name: f"{readable(each.mean_return)}{_PLUS_MINUS}{each.error_text}"
            + (" (default)" if each.is_default and BEST in names else "")
            for each in verdict.scores
        }
        episodes = verdict.scores[0].episodes if verdict.scores else ""
        codes = ", ".join(each.code for each in verdict.findings) or "none"
        name = _tag("span", _line(number), run.name, style="white-space: nowrap")
        rows.append([name, *(cells.get(each, "") for each in names), episodes, codes])
        for each in verdict.findings:
            findings.setdefault((number, each.code), (run.name, each))  # one seed speaks for its group
    if not rows:
        return Html()
    heads = ["Run", *map(str.capitalize, names), "Episodes", "Findings"]
    parts = [_tag("p", "The mean return on fresh episodes, with its standard error."), _table(heads, rows)]
    for where, each in findings.values():
        title = _tag("b", each.code if len(rows) == 1 else f"{each.code} in {where}", ": ")
        pieces = re.split(r"(--set \S+)", each.remedy)
        remedy = [_tag("code", piece) if piece.startswith("--set") else piece for piece in pieces]
        parts.append(_tag("p", title, each.evidence, Html("<br>"), *remedy, class_="finding"))
    return _tag("div", *parts)


def _constraints(runs: Sequence[Record]) -> Html:
    rows = []
    for run in runs:
        for key, cost in run.summary.get("best_eval_info", {}).items():
            if (limit := run.settings.get(f"policy.constraints.{key}")) is not None:
                rows.append([run.name, key, readable(limit), readable(cost), "no" if cost > limit else "yes"])
    return _table(["Run", "Cost", "Limit", "With the best weights", "Within the limit"], rows)


def _outcomes(groups: Groups) -> Html:
    count = "{:,}".format
    formats: dict[str, Callable[[Any], str]] = {
        "env_step": count,
        "train_iter": count,
        "best_eval_return": readable,
        "wall_seconds": "{:,.1f}".format,
    }
    titles = ["Env steps", "Updates", "Best evaluation", "Seconds"]
    if all(run.summary.get("env_step") == 0 for group in groups for run in group):  # as in offline runs
        del formats["env_step"], titles[0]
    rows = []
    for number, group in enumerate(groups):
        for run in group:
            status = ": ".join(str(run.summary[key]) for key in ("status", "error") if key in run.summary)
            figures = ["" if run.summary.get(key) is None else how(run.summary[key]) for key, how in formats.items()]
            rows.append([_tag("span", _line(number), run.name), "" if run.seed is None else run.seed, status, *figures])
    return _table(["Run", "Seed", "Status", *titles], rows)


def _charts(groups: Groups, names: Iterable[str], large: bool = False, by_time: bool = False) -> Html:
    figures = []
    for name in names:
        if any(name in run.curves for group in groups for run in group):
            title = _RETURNS.get(name, name)
            if by_time:
                title += " by time"
            svg = chart(groups, name, (5.6, 3.2) if large else (3.7, 2.3), by_time)
            image = f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
            figures.append(_tag("figure", _tag("figcaption", title), Html(image)))
    return _tag("div", *figures, class_="charts", style=f"--least: {28 if large else 19}rem") if figures else Html()


def _times(groups: Groups, labels: list[Html]) -> Html:
    seconds = [_mean_seconds(group) for group in groups]
    rows = []
    for name in sorted(dict.fromkeys(name for each in seconds for name in each), key=lambda name: name == "the rest"):
        row = [name]
        for number, each in enumerate(seconds):
            share = each.get(name, 0) / (sum(each.values()) or 1)
            bar = _tag("span", class_="bar", style=f"width: {8 * share:.2f}rem; background: {line_style(number)[0]}")
            row.append(_tag("span", bar, f"{each[name]:,.2f} s, {share:.0%}") if name in each else "")
        rows.append(row)
    return _table(["Middleware", *labels], rows)


def _mean_seconds(group: Sequence[Record]) -> dict[str, float]:
    """The mean seconds spent in each middleware, over the group's runs that have ended."""
    summaries = [run.summary for run in group if "stage_seconds" in run.summary]
    means: dict[str, float] = {}
    for summary in summaries:
        parts = {**summary["stage_seconds"], "snapshots": summary.get("snapshot_seconds", 0)}
        parts["the rest"] = max(0, summary["wall_seconds"] - sum(parts.values()))
        for name, seconds in parts.items():
            means[name] = means.get(name, 0) + seconds / len(summaries)
    return means


def _section(title: str, content: Html) -> Html:
    return _tag("section", _tag("h2", title), content) if content else Html()


def _table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> Html:
    lines = [_tag("tr", *(_tag("th", head) for head in heads))]
    lines += [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("div", _tag("table", *lines), class_="table") if rows else Html()


def _tag(name: str, *children: object, **attributes: str) -> Html:
    opening = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else html.escape(printable(str(child))) for child in children)
    return Html(f"<{name}{opening}>{content}</{name}>")
