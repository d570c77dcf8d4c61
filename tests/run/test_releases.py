"""Runs that earlier releases stored open, act as they did, and resume with all of their state.

The expected figures are what those releases measured: see `format1/make.py`. Never make the runs again.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe.run import Run
from tests.run.format1 import cases, user_algorithm, user_team

RUNS = [f"{release}/{name}" for release, names in cases.RELEASES.items() for name in names]
IN_ONE_PROCESS = [each for each in RUNS if not each.endswith("collectors")]


def copied(stored):
    """The name of a copy of that run in the current folder, and the figures of the release that made it."""
    folder = cases.HERE / stored
    shutil.copytree(folder, folder.name, ignore=shutil.ignore_patterns("expected.json"))
    return folder.name, json.loads((folder / "expected.json").read_text())


def assert_agrees(found, expected):
    """Equal but for the rounding in which CPUs differ."""
    for key, value in expected.items():
        assert found[key] == pytest.approx(value, rel=1e-4, abs=1e-4), key


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stored", RUNS)
def test_it_acts_as_it_did(stored, caplog):
    name, expected = copied(stored)
    assert_agrees(cases.behaviour(name), expected["stored"])
    assert warnings(caplog) == []


@pytest.mark.parametrize(("stored", "module"), [("0.2/own_algorithm", user_algorithm), ("0.2/mappo", user_team)])
def test_one_whose_module_is_not_imported_opens_with_trust(stored, module, monkeypatch):
    name, expected = copied(stored)
    monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setattr("rlpipe.config.trust.named", {})
    monkeypatch.setattr(sys.modules[module.__package__], module.__name__.rpartition(".")[2], module)  # to restore it
    with pytest.raises(rlpipe.UsageError, match="--trust"):
        rlpipe.evaluate(name)
    result = rlpipe.evaluate(name, episodes=3, checkpoint="last", trust=True)
    assert result.returns == pytest.approx(expected["stored"]["returns"], rel=1e-4, abs=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stored", IN_ONE_PROCESS)
def test_it_resumes_as_its_release_resumed_it(stored, caplog):
    name, expected = copied(stored)
    evaluations = cases.progress(name)["eval_return"]
    cases.resume(name)
    assert warnings(caplog) == []
    found, expected = cases.progress(name) | cases.behaviour(name), expected["resumed"]
    if "0.1" in stored or "0_1" in stored:
        # Evaluations now draw 31-bit seeds, so later returns differ, and with them `best`. Training is still the same.
        made_by_0_1 = stored.startswith("0.1")  # which did not evaluate the final weights
        assert len(found["eval_return"]) == len(expected["eval_return"]) + made_by_0_1
        kept = evaluations if made_by_0_1 else evaluations[:-1]  # a resume drops the closing evaluation
        assert found["eval_return"][: len(kept)] == kept
        assert found["best_eval_return"] == max(found["eval_return"])
        for key in ("eval_return", "best_eval_return", "best weights", "best actions"):
            del expected[key]
    elif (returns := expected["eval_return"]) and returns[0] > max(returns[1:]):
        expected["best_eval_return"] = max(returns[1:])  # 0.2 let the untrained weights be `best`
        del expected["best weights"], expected["best actions"]
    assert_agrees(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("release", cases.RELEASES)
def test_a_job_with_collectors_resumes_with_its_replay_and_its_optimiser(release, capfd):
    """The order in which its processes act varies, so only what is counted can be compared."""
    name, _ = copied(f"{release}/collectors")
    before, rows = cases.progress(name), Run.open(name).metrics
    cases.resume(name)
    after = cases.progress(name)
    assert after["replay rows"] == [after["env_step"]] and after["env_step"] >= cases.MORE_STEPS
    assert after["optimiser steps"] == [after["train_iter"]] and after["train_iter"] > before["train_iter"]
    assert after["best_eval_return"] >= before["best_eval_return"]
    assert Run.open(name).metrics[0] == rows[0]
    assert "warning" not in capfd.readouterr().err.lower()


def test_a_report_has_them_all():
    rlpipe.report([cases.HERE / each for each in RUNS], out="report.html")
    page = Path("report.html").read_text()
    assert [name for name in cases.CASES if name not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["0.1/priorities", "0.2/ppo", "0.2/offline", "0.2/own_algorithm"])
def test_its_export_acts_as_it_did(stored):
    onnxruntime = pytest.importorskip("onnxruntime")
    name, expected = copied(stored)
    graph = onnxruntime.InferenceSession(rlpipe.load_policy(name, checkpoint="last").export("policy.onnx"))
    actions = graph.run(None, {"obs": np.array(cases.observations(name))})[0]
    assert cases.numbers(actions) == pytest.approx(expected["stored"]["last actions"], abs=1e-4)
