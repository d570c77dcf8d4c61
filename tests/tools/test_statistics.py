"""A report's statistics, against literal values and simulated data, and the files that hold them."""

import csv
import math
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import rlpipe
from rlpipe.cli import main
from rlpipe.config import compile_config
from rlpipe.tools.report.groups import Curve, find_runs, labels_of, mean_and_interval, read_groups
from rlpipe.tools.report.scores import compare
from rlpipe.tools.report.statistics import (
    improvement_interval,
    interquartile_mean,
    interval,
    mean,
    probability_of_improvement,
)
from tests.tools.test_report import Page, fake


def tasks(*runs):
    return [np.array(each, float) for each in runs]


def test_the_statistics_have_their_literal_values():
    assert interquartile_mean(tasks([100, 1, 2, 3, 4, 5, 6, -50])) == 3.5
    assert interquartile_mean(tasks([1, 2, 9])) == 4  # a quarter of three runs is none
    assert interquartile_mean(tasks([0, 1], [2, 3, 40])) == pytest.approx(5 / 3)
    assert interquartile_mean(tasks([0.9] * 20, [0.1] * 5)) == pytest.approx(0.5)
    assert mean(tasks([0, 1], [2, 3, 40])) == 7.75
    assert probability_of_improvement(tasks([1, 2, 3]), tasks([2, 0])) == 0.75
    assert probability_of_improvement(tasks([1, 2, 3], [0]), tasks([2, 0], [5, 6])) == 0.375


def test_the_bootstrap_draws_within_each_task():
    low, high = interval(tasks([0, 0, 0, 0, 0.01], [10] * 5))
    assert 4.99 < low <= 5 <= high < 5.01


@pytest.mark.parametrize("runs", [[1, 2], [1, 2, 3, 4], [500] * 10])
def test_too_few_or_equal_scores_have_no_interval(runs):
    assert interval(tasks(runs)) is None


# The true IQM is twice the integral of the quantile function from 1/4 to 3/4.
SCORES = {
    "normal": (lambda rng, shape: rng.normal(size=shape), 0),
    "skewed": (lambda rng, shape: rng.exponential(size=shape), 1 - 1.5 * np.log(0.75) - 0.5 * np.log(4)),
}


@pytest.mark.parametrize(("count", "runs"), [(1, 5), (1, 8), (3, 5)])
@pytest.mark.parametrize("kind", SCORES)
def test_an_interval_covers_the_truth_95_times_in_100(kind, count, runs):
    (draw, truth), rng = SCORES[kind], np.random.default_rng(0)
    ends = [interval(list(draw(rng, (count, runs)))) for _ in range(300)]
    assert np.mean([low <= truth <= high for low, high in ends]) >= 0.93  # 300 trials have a standard error of 0.013


@pytest.mark.parametrize("runs", [2, 3, 5, 10, 30])
@pytest.mark.parametrize("truth", [0.5, 0.75, 0.95])
def test_the_interval_of_an_improvement_covers_the_truth_where_it_varies_most(runs, truth):
    """Our runs either win or lose against all of theirs, so the coverage is a sum of binomial probabilities."""
    coverage = 0
    for wins in range(runs + 1):
        low, high = improvement_interval(tasks([1] * wins + [-1] * (runs - wins)), tasks([0] * runs))
        if low <= truth <= high:
            coverage += math.comb(runs, wins) * truth**wins * (1 - truth) ** (runs - wins)
    assert coverage >= 0.95


def test_the_interval_of_an_improvement_is_wilsons_with_a_continuity_correction():
    ours, theirs = tasks([1] * 81 + [-1] * 182), tasks([0] * 263)  # the closed form for 81 of 263, with z = 1.96
    assert improvement_interval(ours, theirs) == pytest.approx((0.2535, 0.3682), abs=1e-4)


def test_hundreds_of_seeds_need_little_memory():
    ours, theirs = tasks(range(300)), tasks(range(100, 400))
    curves = [Curve(np.arange(250.0) * 300 + seed, np.zeros(250)) for seed in range(300)]
    tracemalloc.start()
    try:
        interval(ours), improvement_interval(ours, theirs), mean_and_interval(curves)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def group(folder, config, scores, status="finished", steps=100):
    for seed, score in enumerate(scores):
        rows = [
            {"env_step": 0, "eval_return": 999, "wall_seconds": 0},
            {"env_step": steps, "loss": 1, "wall_seconds": 4},
        ]
        rows.append({"env_step": steps, "eval_return": score, "wall_seconds": 5})
        name = fake(
            f"{folder}/{seed}", {"seed": seed, "max_env_step": 100, **config}, rows, status=status, env_step=steps
        )
        Path(name, "origin.json").write_text('{"format": 1}')
        Path(name, "fingerprints.json").write_text('{"settings": {}, "pipeline": []}')


def test_a_sweeps_folder_gives_a_row_for_each_group_from_its_final_scores():
    group("all/slow", {"learn": {"rate": 1}}, [1, 2, 3, 4, 100])
    group("all/fast", {"learn": {"rate": 2}}, [5, 5, 5, 5, 5])
    assert main(["report", "all", "--csv", "scores.csv", "--out", "page.html"]) == 0
    fast, slow = csv.DictReader(Path("scores.csv").read_text().splitlines())
    assert fast == {"learn.rate": "2", "runs": "5", "mean": "5.0", "iqm": "5.0", "low": "", "high": "", "flags": ""}
    assert (slow["mean"], slow["iqm"]) == ("22.0", "3.0") and float(slow["low"]) < 3 < float(slow["high"])
    page = Page("page.html")
    assert ["rate 2", "rate 1", "0.80", "0.30 to 0.99"] in page.rows and "Evaluation return by time" in page.images
    assert read_groups(["all/fast/0"])[0][0].by_time["eval_return"].steps.tolist() == [0, 4]


def test_what_should_not_be_averaged_is_flagged():
    group("all/a", {"rate": 1}, [1, 2])
    group("all/b", {"rate": 1}, [50], status="stopped")
    group("all/c", {"rate": 2}, [1, 2, 3, 4, 5])
    group("all/d", {"rate": 2}, [9], status="solved", steps=50)
    group("all/e", {"rate": 3, "max_env_step": 200}, [1], status="failed")
    group("all/f", {"rate": 4, "max_env_step": 200}, [1, 2, 3, 4, 5])
    rows = compare(read_groups(find_runs([Path("all")]))).rows
    assert [row.figures[0] for row in rows] == [1.5, 4, None, 3]
    assert [row.flags[:2] for row in rows] == [
        ["1 unfinished left out", "too few seeds for an interval"],
        ["a seed is repeated", "unequal lengths"],
        ["1 unfinished left out"],
        ["its budget of 200 env steps differs from another group's"],
    ]


@pytest.mark.parametrize(("key", "pairs"), [("collector_env_num", 1), ("max_evaluator_steps", 0)])
def test_groups_that_differ_in_a_key_of_the_task_are_not_ranked_against_each_other(key, pairs):
    group("all/a", {"env": {key: 10}}, [1, 2])
    group("all/b", {"env": {key: 20}}, [3, 4])
    assert len(compare(read_groups(find_runs([Path("all")]))).improvements) == pairs


def test_a_run_of_0_1_is_flagged_for_its_old_evaluation_and_is_on_the_same_task_as_a_new_one():
    old = Path(__file__).parents[1] / "run/format1/ppo"
    new = rlpipe.train(old / "config.yaml", steps=32, out="new")
    flags = [row.flags for row in compare(read_groups([old, new.path])).rows]
    assert ["the final weights were not evaluated" in each for each in flags] == [True, False]
    assert all("budget" in each[-1] for each in flags)


def test_runs_are_found_through_links_and_beside_a_users_own_files():
    group("all/trials", {}, [1])
    group("elsewhere", {}, [1])
    Path("all/link").symlink_to(Path("elsewhere").absolute())
    Path("all/loop").symlink_to(Path("all").absolute())
    Path("all/config.yaml").write_text("seed: 1")
    assert find_runs([Path("all")]) == [Path("all/link/0"), Path("all/trials/0")]


def test_of_many_groups_the_best_is_paired_with_each_other():
    for number in range(7):
        group(f"all/{number}", {"size": number}, [number, number + 1])
    pairs = compare(read_groups(find_runs([Path("all")]))).improvements
    assert [pair[:2] for pair in pairs] == [("size 6", f"size {number}") for number in range(5, -1, -1)]


def test_methods_are_compared_over_tasks_on_one_scale():
    for algo, small, large in ("ppo", [0, 1], [1000, 3000]), ("dqn", [3, 4], [1000, 5000]):
        for env, scores in {"Small": small, "Large": large}.items():
            group(f"all/{algo}/{env}", {"env": {"env_id": env}, "policy": {"type": algo}}, scores)
    comparison = compare(read_groups(find_runs([Path("all")])))
    assert [(row.label, row.figures[0]) for row in comparison.overall] == [
        ("type dqn, over 2 tasks", 0.6875),
        ("type ppo, over 2 tasks", 0.1875),
    ]
    assert comparison.improvements[-1][:3] == ("type dqn, over 2 tasks", "type ppo, over 2 tasks", (0.625 + 1) / 2)


def test_a_label_has_every_setting_that_differs():
    for number in range(2):
        group(f"all/{number}", {**dict.fromkeys("abcde", number), "same": 1}, [1])
    assert labels_of(read_groups(find_runs([Path("all")]))) == ["a 0, b 0, c 0, d 0, e 0", "a 1, b 1, c 1, d 1, e 1"]


def test_a_label_leaves_out_the_defaults_of_the_algorithm_that_it_names():
    for number, (algo, changes) in enumerate([("dqn", {}), ("dqn", {"nstep": 3}), ("ppo", {})]):
        cfg = compile_config({"policy": {"type": algo, **changes}})
        fake(f"all/{number}", cfg.model_dump() | {"exp_name": "run"}, [{"env_step": 1}])
    labels = labels_of(read_groups(find_runs([Path("all")])))
    assert labels == ["policy.type dqn, nstep 1", "policy.type dqn, nstep 3", "policy.type ppo"]


def test_a_repeated_seed_gives_no_interval():
    group("all/a", {}, [1, 2, 3])
    group("all/b", {}, [1, 2, 3])
    group("all/c", {"rate": 1}, [1, 2, 3])
    comparison = compare(read_groups(find_runs([Path("all")])))
    assert (comparison.rows[0].figures, comparison.improvements) == ([2, 2, None, None], [])


def test_a_control_character_stays_in_its_cell_and_reaches_no_file():
    for number, note in enumerate(["plain\x1b", "x\r=1+1", "y\n=2", "\t=3"]):
        group(f"all/{number}", {"note": note}, [1])
    files = rlpipe.report("all", out=["a.csv", "a.tex", "a.md"])
    cells = [row[0] for row in csv.reader(files[0].read_text().splitlines())]
    assert cells == ["note", r"plain\x1b", r"x\x0d=1+1", r"y\x0a=2", r"\x09=3"]
    assert all(file.read_bytes().decode().replace("\n", "").isprintable() for file in files)


def test_labels_stay_text_in_every_format():
    nasty = r"=cmd|\input{x} <b>$a_1$ & 5%"
    group("all/a", {"+name": nasty, "size": -1}, [1, 2])
    group("all/b", {"+name": "plain", "size": -2}, [3, 4])
    table, latex, markdown, svg = rlpipe.report("all", out=["a.csv", "a.tex", "a.md", "a.svg"])
    assert [row[:2] for row in csv.reader(table.read_text().splitlines())][:2] == [
        ["'+name", "size"],
        [f"'{nasty}", "-1"],
    ]
    assert r"=cmd\textbar{}\textbackslash{}input\{x\} \textless{}b\textgreater{}\$a\_1\$ \& 5\%" in latex.read_text()
    assert r"=cmd\|\\input{x} \<b\>\$a\_1\$ \& 5%" in markdown.read_text()
    assert any(nasty in text for text in ElementTree.parse(svg).getroot().itertext())
    with pytest.raises(rlpipe.UsageError, match=r"they have .*eval_return"):
        rlpipe.report("all", metric="eval_retrun")
