"""Only Linux is tested. These tests take away what Windows lacks, which covers what macOS lacks too."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rlpipe.config.dump import as_yaml
from rlpipe.run import Run
from rlpipe.utils import files
from tests.framework.resuming import PPO, config
from tests.framework.router.helpers import Command, is_alive, until


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("windows")), prepend=os.pathsep)


PROGRAM = """
import builtins, importlib, pkgutil, sitecustomize

import pytest

import rlpipe
from tests.framework.resuming import newest_slot
from tests.kit import same_weights

PROGRAMS = ("rlpipe.__main__", "rlpipe.envs.managers.worker")  # the second is started only where the system is POSIX
for module in pkgutil.walk_packages(rlpipe.__path__, "rlpipe."):
    if module.name not in PROGRAMS:
        importlib.import_module(module.name)
builtins.__import__ = sitecustomize.real_import  # capture would not replay code that calls the stand-in

for preset in ("cartpole_ppo", "cartpole_dqn"):
    run = rlpipe.resume(rlpipe.train(preset, steps=1024, overrides={"policy.compile": True}), steps=2048)
    assert run.summary["env_step"] >= 2048 and run.summary["train_iter"] > 0
    saved = newest_slot(run.path).read()["parts"]["shared policy"]["model"]
    assert same_weights(rlpipe.load_policy(run, checkpoint="last").policy.weights(), saved)

with pytest.raises(rlpipe.UsageError, match="Subprocess envs need Linux or macOS"):
    rlpipe.train("cartpole_ppo", overrides={"env.manager.type": "subprocess"})
"""


@pytest.mark.slow
def test_it_imports_trains_and_resumes_without_what_only_posix_has(windows):
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0 and "compiling needs Linux or macOS" in done.stderr, done.stderr


@pytest.mark.slow
def test_ctrl_c_stops_a_sweeps_run_with_a_snapshot(windows, stack):
    Path("long.yaml").write_text(as_yaml(config(PPO, {"max_env_step": 10**9, "snapshot.every_seconds": None})))
    sweep = Command(stack, "sweep", "long.yaml", "--seeds", 0, "--out", "sweep")
    [metrics] = until(lambda: [path for path in Path("sweep").rglob("metrics.jsonl") if path.stat().st_size])
    sweep.process.send_signal(signal.SIGINT)
    assert sweep.status() == 130
    run = Run.open(metrics.parent)
    assert run.summary["status"] == "stopped" and any(run.snapshot_dir.iterdir())


WORKER = """
import os, pathlib, time

def main():
    if not pathlib.Path("started").exists():
        try:
            print("pid", os.getpid(), flush=True)
            pathlib.Path("started").touch()
            while True:
                time.sleep(0.01)
        finally:
            print("cleaned up", flush=True)
    raise ValueError("a bug")
"""


def test_a_launchers_worker_cleans_up_after_ctrl_c_or_a_kill_and_its_failure_is_reported(windows, stack):
    Path("job.py").write_text(WORKER)
    started = Path("started")
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        started.unlink(missing_ok=True)
        job = Command(stack, "launch", "--main", "job.main", "--parallel-workers", 1)
        until(started.exists)
        job.process.send_signal(number)
        assert job.status() == status
        until(lambda job=job: not is_alive(int(job.says(r"pid (\d+)")[0])))
        assert "cleaned up" in job.log
    job = Command(stack, "launch", "--main", "job.main", "--parallel-workers", 1)
    assert job.status() == 1 and "Node 0 failed: ValueError: a bug" in job.log


def test_a_file_is_replaced_once_its_reader_has_closed_it(monkeypatch):
    refusals = [PermissionError(13, "Access is denied")] * 2

    def replace(source, target):
        if refusals:
            raise refusals.pop()
        source.rename(target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        patch.setattr(sys, "platform", "win32")
        files.write_atomically(Path("summary.json"), b"new")
    assert Path("summary.json").read_bytes() == b"new" and not refusals
