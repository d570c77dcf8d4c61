"""Runs that were written in format 1. Never regenerate them: they stand for what users have stored."""

import shutil
from pathlib import Path

import pytest

import rlpipe
import tests.toys  # noqa: F401, so that a stored run may name its envs
from rlpipe.config import load_config
from rlpipe.run import Run
from tests.run.format1.cases import weight_sum


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "returns", "updates", "weights"),
    [
        ("dqn", [10, 10, 9], 26, 49.4102),
        ("ppo", [-286.15, -203.93, -221.77], 30, 816.5492),
        ("ppg", [-279.5, -173.23, -232.98], 30, 180.7417),
        ("sac", [-264.99, -208.49, -200.82], 29, 34.3318),
        ("td3", [-252.47, -207.92, -174.41], 29, 36.1084),
        ("board", [18, 15, 13], 60, 173.3533),  # whose (4, 4, 6) planes were read as 4 channels
    ],
)
def test_a_run_of_format_1_acts_and_resumes_as_it_did(name, returns, updates, weights, caplog):
    """The figures are what version 0.1 gave; `weights` is the sum of their sizes after resuming."""
    path = shutil.copytree(Path(__file__).with_name("format1") / name, name)
    assert rlpipe.evaluate(path, episodes=3, checkpoint="last").returns == pytest.approx(returns, abs=0.05)

    rows, ended_at = Run.open(path).metrics, Run.open(path).summary["env_step"]
    run = rlpipe.resume(path, steps=240)
    assert (run.summary["env_step"], run.summary["train_iter"]) == (240, updates)
    kept = [row for row in rows if row["env_step"] < ended_at]
    assert run.metrics[: len(kept)] == kept
    assert weight_sum(rlpipe.load_policy(run, checkpoint="last")) == pytest.approx(weights, rel=1e-4)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_key_that_format_1_kept_without_using_it_still_has_no_effect():
    path = Path(shutil.copytree(Path(__file__).with_name("format1") / "ppo", "ppo"), "config.yaml")
    path.write_text(path.read_text().replace("  learn:\n", "  learn:\n    optimizer: radam\n"))
    learn = load_config(rlpipe.resume(path.parent, steps=240).config_path).policy.learn
    assert (learn.optimizer, learn.kl_guard) == ("adam", None)
