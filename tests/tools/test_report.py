import base64
import json
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import rlpipe
from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from rlpipe.tools.report.charts import chart
from rlpipe.tools.report.groups import Curve, mean_and_interval, read_groups
from tests.kit import settings


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.rows, self.text, self._in_row = set(), {}, [], "", False
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert set(attributes) <= {"lang", "charset", "name", "content", "class", "style", "alt", "src"}
        if "src" in attributes:
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.images[attributes["alt"]] = ElementTree.fromstring(svg)
        if tag == "tr":
            self._in_row = True
            self.rows.append([])

    def handle_endtag(self, tag):
        self._in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self._in_row:
            self.rows[-1].append(data)


def fake(name, config, rows=(), **summary):
    run = Run.create(name, as_yaml({"exp_name": name, **config}))
    run.metrics_path.write_text("".join(json.dumps({"train_iter": 0, **row}) + "\n" for row in rows))
    if summary:
        run.write_summary(summary)
    return name


def test_one_runs_page_has_its_curves_times_and_config(capsys):
    rlpipe.train(settings("dqn", {"metrics.every_steps": 8}), steps=32, out="run")
    assert main(["report", "run"]) == 0
    assert capsys.readouterr().out == f"{Path('run/report.html')}\n"
    page = Page("run/report.html")
    assert {"Evaluation return", "Training return", "loss", "env steps per second"} <= page.images.keys()
    assert page.rows[1][:6] == ["run", "0", "finished", "32", "4", "3.0"]
    assert {"StepCollector", "OffPolicyLearner", "snapshots", "the rest"} <= {row[0] for row in page.rows}
    assert ["policy.learn.batch_size", "8"] in page.rows
    assert not page.tags & {"script", "link", "iframe"}


def test_seeds_are_grouped_and_the_settings_that_differ_are_listed():
    rows = [{"env_step": step, "eval_return": step} for step in (0, 10)]
    names = [
        fake(f"{rate}/run{seed}", {"seed": seed, "learn": {"rate": rate, "size": 8}, **more}, rows)
        for seed in (0, 1)
        for rate, more in ((1, {}), (2, {"extra": True}))
    ]
    groups = read_groups([*names, names[0]])
    assert [[run.name for run in group] for group in groups] == [["1/run0", "1/run1"], ["2/run0", "2/run1"]]
    assert main(["report", *names]) == 0
    page = Page("report.html")
    for row in ["learn.rate", "1", "2"], ["extra", "(not set)", "true"], ["learn.size", "8"]:
        assert row in page.rows


def test_only_five_or_more_different_seeds_get_a_band():
    for rate, seeds in enumerate([range(5), range(4), [0, 0, 1, 2, 3]]):
        for number, seed in enumerate(seeds):
            fake(f"{rate}/{number}", {"seed": seed, "rate": rate}, [{"env_step": x, "loss": seed} for x in (0, 10)])
    groups = read_groups(sorted(Path().glob("*/*")))
    svg = ElementTree.fromstring(chart(groups, "loss", (4, 3), by_time=False))
    assert len([each for each in svg.iter() if "PolyCollection" in each.get("id", "")]) == 1


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (5, 2.776), (31, 2.042)])
def test_the_interval_is_students_over_the_steps_that_all_seeds_have(count, t):
    curves = [Curve(np.array([seed > 0, 4.0 + seed]), np.array([seed > 0, 4.0 + seed]) + seed) for seed in range(count)]
    mean, half = mean_and_interval(curves)
    assert mean.steps.tolist() == [1, 4]
    np.testing.assert_allclose(mean.values, mean.steps + (count - 1) / 2)
    np.testing.assert_allclose(half, t * np.std(range(count), ddof=1) / count**0.5, rtol=1e-3)


def test_a_long_run_is_thinned_to_means_and_its_speed_comes_from_its_clock():
    rows = [{"env_step": 100 * row, "loss": row % 2, "wall_seconds": row / 2} for row in range(1, 1001)]
    late = {"env_step": 500, "eval_return": 1, "wall_seconds": 400}
    ((run,),) = read_groups([fake("run", {}, [*rows, late])])
    assert run.curves["loss"].values.tolist() == [0.5] * 250
    assert set(run.curves["env steps per second"].values) == {200}


def test_names_values_and_errors_are_shown_as_text():
    nasty = """<script a="'>$\\x{$&amp;"""
    ending = {"status": "failed", "error": nasty, "wall_seconds": 1, "stage_seconds": {nasty: 1}}
    names = [fake(f"{nasty}{n}", {nasty: nasty * n}, [{"env_step": 1, nasty: 1}], **ending) for n in (1, 2)]
    assert main(["report", *names, "--out", "pages/a.html"]) == 0
    page = Page("pages/a.html")
    assert "script" not in page.tags and nasty in page.images
    assert [f"{nasty}1", f"failed: {nasty}", "1.0"] in page.rows
    assert [nasty, nasty, nasty * 2] in page.rows


def test_runs_that_are_young_killed_or_diverged_still_get_a_page():
    rows = [[], [{"env_step": 5, "loss": None, "eps": 1, "wall_seconds": 0}], [{"env_step": 9, "eps": 1}]]
    assert main(["report", *(fake(f"run{seed}", {"seed": seed}, each) for seed, each in enumerate(rows))]) == 0
    page = Page("report.html")
    assert list(page.images) == ["eps"] and "No episode has ended yet" in page.text
    assert ["run1", "1", "running or killed", "5", "0", "0.0"] in page.rows


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent", "absent is not a run folder"),
        ("run --out run/config.yaml", "should end in .html"),
        ("damaged", "summary.json is damaged"),
        ("run", "pip install '.[report]'"),
    ],
)
def test_bad_input_and_a_missing_extra_are_explained(line, message, monkeypatch, capsys):
    fake("run", {}, [{"env_step": 1, "loss": 1}])
    Path(fake("damaged", {}), "summary.json").write_text("{")
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    assert main(["report", *line.split()]) == 2
    assert message in capsys.readouterr().err
