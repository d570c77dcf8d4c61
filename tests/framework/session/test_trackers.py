"""Trackers get every row, keep one run across a resume, and cannot stop training."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.framework.session import trackers
from tests.framework.resuming import PPO, config, crashed
from tests.framework.router.helpers import until

QUICK = {"max_env_step": 96, "snapshot.every_seconds": None}
calls = []
release = threading.Event()


class Notes:
    def __init__(self, trouble=None, when="log"):
        self.trouble, self.when, self.test = trouble, when, os.environ.get("PYTEST_CURRENT_TEST")

    def note(self, method, *arguments):
        if method == self.when and self.trouble == "stalls":
            release.wait()
        if method == self.when and self.trouble == "fails":
            raise ConnectionError("the server is down")
        if self.test == os.environ.get("PYTEST_CURRENT_TEST"):  # a stalled one may outlive its test
            calls.append((method, *arguments))

    def start(self, run_id, path, config):
        self.note("start", run_id, config["max_env_step"])

    def log(self, env_step, metrics):
        self.note("log", env_step, metrics.get("loss"))

    def finish(self, summary):
        self.note("finish", summary["status"])


def named(kind, **arguments):
    return {rlpipe.utils.imports.name_of(kind): arguments}


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()
    release.clear()


def test_a_tracker_gets_each_row_and_the_same_id_after_a_resume():
    run = rlpipe.train(config(PPO, QUICK, {"trackers": [Notes]}))
    run_id = calls[0][1]
    rows = [("log", row["env_step"], row.get("loss")) for row in run.metrics]
    assert calls == [("start", run_id, 96), *rows, ("finish", "finished")]
    rlpipe.resume(run, steps=128)
    crashed(config(PPO, {"trackers": [Notes]}), 16)
    starts = [call[1] for call in calls if call[0] == "start"]
    assert starts[:2] == [run_id] * 2 and starts[2] != run_id and calls[-1] == ("finish", "failed")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("when", ["start", "log", "finish"])
@pytest.mark.parametrize(("trouble", "warning"), [("fails", "the server is down"), ("stalls", "has stalled")])
def test_a_tracker_that_fails_or_stalls_stops_neither_training_nor_another(
    trouble, warning, when, caplog, monkeypatch, stack
):
    monkeypatch.setattr(trackers, "_PATIENCE_SECONDS", 0.3)
    stack.callback(release.set)
    name = rlpipe.utils.imports.name_of(Notes)
    run = rlpipe.train(config(PPO, QUICK, {"trackers": [name, {name: {"trouble": trouble, "when": when}}]}))
    assert run.summary["status"] == "finished" and ("finish", "finished") in calls
    assert caplog.text.count(warning) == 1


class Batches(Notes):
    def flush(self):
        self.note("flush")


def test_a_tracker_with_flush_gets_waiting_rows_in_batches():
    fed = trackers.Trackers(Path(), {"trackers": [named(Batches, trouble="stalls", when="start")], "max_env_step": 1})
    for step in range(250):
        fed.log(step, {})
    release.set()
    until(lambda: calls.count(("flush",)) == 3)  # the last rows do not wait for the run's end
    fed.finish({"status": "finished"})
    batches = [["log"] * rows + ["flush"] for rows in (100, 100, 50, 0)]
    assert [call[0] for call in calls] == ["start", *itertools.chain(*batches), "finish"]


class Slow(Notes):
    def log(self, env_step, metrics):
        time.sleep(0.01)
        super().log(env_step, metrics)


def test_the_end_of_a_run_waits_for_a_tracker_as_long_as_it_makes_progress(monkeypatch):
    monkeypatch.setattr(trackers, "_PATIENCE_SECONDS", 1.0)
    fed = trackers.Trackers(Path(), {"trackers": [named(Slow)], "max_env_step": 1})
    for step in range(150):
        fed.log(step, {})
    fed.finish({"status": "finished"})
    assert calls[1:] == [*(("log", step, None) for step in range(150)), ("finish", "finished")]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("tensorboard", "choose from wandb, mlflow"),
        ("pathlib:Path", "lacks start, log, finish"),
        ("wandb", r"'.\[wandb]'"),
    ],
)
def test_a_wrong_tracker_is_refused_before_a_folder_is_made(entry, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match=message):
        rlpipe.train(config(PPO, QUICK, {"trackers": [entry]}))
    assert not list(Path().iterdir())


READ_BACK = """
import json, pathlib, rlpipe
from tests.framework.resuming import PPO, config

trackers = [{"wandb": {"mode": "offline"}}, {"mlflow": {"tracking_uri": "sqlite:///mlflow.db"}}]
run = rlpipe.resume(rlpipe.train(config(PPO, {"trackers": trackers}), steps=80, out="run"), steps=160)

import mlflow
client = mlflow.MlflowClient("sqlite:///mlflow.db")
[tracked] = client.search_runs([client.get_experiment_by_name("rlpipe").experiment_id])
losses = [(each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, "loss")]
print(json.dumps([tracked.info.status, tracked.data.params["policy.type"], sorted(losses)]))
"""


@pytest.mark.slow
def test_the_real_wandb_and_mlflow_each_keep_one_run_across_a_resume(monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run([sys.executable, "-c", READ_BACK], capture_output=True, text=True)
    assert done.returncode == 0 and "The tracker" not in done.stderr, done.stderr
    losses = [[row["env_step"], row["loss"]] for row in rlpipe.run.Run.open("run").metrics if "loss" in row]
    assert json.loads(done.stdout.splitlines()[-1]) == ["FINISHED", "ppo", losses]

    run_id = json.loads(Path("run/tracking.json").read_text())["id"]
    parts = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {part.name for part in parts} == {f"run-{run_id}.wandb"}
    recorded = b"".join(part.read_bytes() for part in parts)
    assert all(repr(loss).encode() in recorded for _, loss in losses)
