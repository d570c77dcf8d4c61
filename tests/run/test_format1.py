"""Runs that were written in format 1. Never regenerate them: they stand for what users have stored."""

import shutil
from pathlib import Path

import pytest

import rlpipe
from rlpipe.run import Run
from rlpipe.tools.evaluate import evaluate_run


@pytest.mark.parametrize(
    ("name", "returns", "updates"), [("dqn", [10, 10, 9], 18), ("ppo", [-286.15, -203.93, -221.77], 22)]
)
def test_a_run_of_format_1_evaluates_and_resumes(name, returns, updates, caplog):
    path = shutil.copytree(Path(__file__).with_name("format1") / name, name)
    assert evaluate_run(path, episodes=3, checkpoint="last")["returns"] == pytest.approx(returns, abs=0.05)

    rows = Run.open(path).metrics
    run = rlpipe.resume(path, steps=240)
    assert (run.summary["env_step"], run.summary["train_iter"]) == (240, updates + 8)
    kept = [row for row in rows if row["env_step"] < 176]
    assert run.metrics[: len(kept)] == kept
    assert "snapshot has" not in caplog.text
