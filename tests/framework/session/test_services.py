"""The bundled trackers, with the real MLflow on SQLite and the real W&B offline or against a loopback server."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from rlpipe.framework.session.services import MLflow
from tests.framework.router.helpers import LOOPBACK

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_telemetry_or_the_users_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def run_program(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


BAD_NAMES = ["reward/", "/reward", "a//b", "a/../b", "..a", ".", "", "x" * 300, "x" * 301, "cost ($)", "cost [$]"]

TWO_RUNS = """
import json, multiprocessing, pathlib, sys
import mlflow.store.tracking.sqlalchemy_store
from rlpipe.framework.session.services import MLflow

def track(run_id):
    names = json.loads(sys.argv[1])
    tracker = MLflow("sqlite:///mlflow.db")
    together.wait()
    tracker.start(run_id, pathlib.Path("sweep", run_id), {"kwargs": dict.fromkeys(names, 1)})
    for step in range(100):
        tracker.log(step, {"loss": step / 2, **{name: float(index) for index, name in enumerate(names)}})
    send, tracker._client.log_batch = tracker._client.log_batch, None  # the store fails once
    try:
        tracker.flush()
    except TypeError:
        tracker._client.log_batch = send
    tracker.flush()
    tracker.finish({"status": "finished"})

context = multiprocessing.get_context("fork")
together = context.Barrier(2)
runs = [context.Process(target=track, args=[run_id]) for run_id in "ab"]
for run in runs:
    run.start()
for run in runs:
    run.join()
sys.exit(any(run.exitcode for run in runs))
"""


def test_two_runs_that_create_one_mlflow_store_keep_every_value_whatever_its_name():
    run_program(TWO_RUNS, json.dumps(BAD_NAMES))
    with closing(sqlite3.connect("mlflow.db")) as store:
        runs = store.execute("SELECT run_uuid, name, status FROM runs ORDER BY name").fetchall()
        assert [run[1:] for run in runs] == [("sweep/a", "FINISHED"), ("sweep/b", "FINISHED")]
        for run_id, *_ in runs:
            curves = {}
            for key, value in store.execute(
                "SELECT key, value FROM metrics WHERE run_uuid = ? ORDER BY step", [run_id]
            ):
                curves.setdefault(key, []).append(value)
            assert curves.pop("loss") == [step / 2 for step in range(100)]
            assert sorted(curves.values()) == [[index] * 100 for index in range(len(BAD_NAMES))]
            assert len(store.execute("SELECT key FROM params WHERE run_uuid = ?", [run_id]).fetchall()) == len(
                BAD_NAMES
            )


def test_mlflow_takes_the_experiment_or_the_run_that_its_variables_name(monkeypatch):
    import mlflow

    client = MagicMock()
    client.search_runs.return_value = []
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri: client)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")
    MLflow("sqlite:///mlflow.db").start("id", Path("run"), {})
    assert client.create_run.call_args.args == ("7",)
    monkeypatch.setenv("MLFLOW_RUN_ID", "given")
    MLflow("sqlite:///mlflow.db").start("id", Path("run"), {})
    assert client.create_run.call_count == 1 and client.get_run.call_args.args == ("given",)


NAMES_AND_FOLDERS = """
import json, os, pathlib, wandb
from rlpipe.framework.session.services import WeightsAndBiases

def place(**options):
    tracker = WeightsAndBiases(**options)
    tracker.start("id", pathlib.Path("sweep/run").resolve(), {})
    run = tracker._run
    print(json.dumps([run.name, os.path.relpath(run.settings.root_dir), run.id]))
    tracker.finish({"status": "finished"})

place()
os.environ.update(WANDB_NAME="from a variable", WANDB_DIR="scratch", WANDB_RUN_ID="given")
place(settings=wandb.Settings(silent=True))
place(name="from the config", dir="other")
"""


def test_wandb_takes_the_config_then_its_variables_then_our_defaults(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for folder in ("sweep/run", "scratch", "other"):
        Path(folder).mkdir(parents=True)
    assert [json.loads(line) for line in run_program(NAMES_AND_FOLDERS).splitlines()] == [
        ["sweep/run", "sweep/run", "id"],
        ["from a variable", "scratch", "given"],
        ["from the config", "other", "given"],
    ]


class TakesNoUploads(BaseHTTPRequestHandler):
    """A W&B server that creates a run, and is then unavailable for its data."""

    def do_POST(self):
        query = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/graphql" or b"CreateRunFiles" in query:
            self.send_error(503)
            return
        run = {"id": "1", "name": "id", "project": {"name": "robots", "entity": {"name": "me"}}}
        answer = json.dumps({"data": {"upsertBucket": {"bucket": run}} if b"upsertBucket" in query else {}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


LEAVES_A_RUN_OPEN = """
import pathlib
from rlpipe.framework.session import services

services._WANDB_FINISH_SECONDS = 0.5
tracker = services.WeightsAndBiases()
tracker.start("id", pathlib.Path.cwd(), {})
tracker.log(1, {"loss": 0.5})
print("logged")
"""


def test_a_wandb_server_that_takes_no_uploads_does_not_block_the_exit(monkeypatch, stack):
    server = stack.enter_context(ThreadingHTTPServer((LOOPBACK, 0), TakesNoUploads))
    threading.Thread(target=server.serve_forever).start()
    stack.callback(server.shutdown)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://{LOOPBACK}:{server.server_port}")
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    monkeypatch.setenv("NO_PROXY", LOOPBACK)
    assert run_program(LEAVES_A_RUN_OPEN).startswith("logged")
