"""The run folder, its metrics and TensorBoard."""

import errno
import os
import struct
from contextlib import closing
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

import rlpipe
from rlpipe.run import Run
from rlpipe.run.metrics import MetricsWriter
from tests.kit import settings


@pytest.fixture
def run():
    return rlpipe.train(settings("dqn", {"metrics.every_steps": 16, "policy.eval.evaluator.eval_freq": 3}), steps=40)


def test_the_folder_holds_the_documented_files(run):
    assert run.path == Path("runs/run").resolve()
    assert {path.name for path in run.path.iterdir()} - {".lock"} == {
        "ckpt", "config.yaml", "metrics.jsonl", "origin.json", "snapshot", "summary.json", "tensorboard",
    }  # fmt: skip
    assert sorted(path.name for path in run.checkpoint_dir.iterdir()) == ["best.safetensors", "last.safetensors"]
    assert run.summary.items() >= {"status": "finished", "env_step": 40, "train_iter": 5, "best_eval_return": 3}.items()
    assert {"StepCollector", "OffPolicyLearner"} <= run.summary["stage_seconds"].keys()
    assert run.summary["wall_seconds"] >= sum(run.summary["stage_seconds"].values())


def test_metric_rows_are_paced_by_steps_and_the_rest_is_written_at_the_end(run):
    rows = [(row["env_step"], row["train_iter"], row.get("eval_return"), "loss" in row) for row in run.metrics]
    assert rows[:4] == [(0, 0, 3, False), (16, 2, None, True), (24, 3, 3, False), (32, 4, None, True)]
    assert rows[4:] == [(40, 5, 3, False), (40, 5, None, True)]  # the closing evaluation, and the rest


def tensorboard_scalars(run_path):
    (path,) = Path(run_path, "tensorboard").iterdir()
    data, scalars = path.read_bytes(), []
    while data:  # a record is its length, a checksum, the event and another checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        scalars += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    return scalars


def test_tensorboard_holds_the_same_numbers(run):
    scalars = tensorboard_scalars(run.path)
    assert [each[1:] for each in scalars if each[0] == "eval_return"] == [(0, 3), (24, 3), (40, 3)]
    assert [each[1:] for each in scalars if each[0] == "episode_length"] == [(16, 3), (32, 3), (40, 3)]


def test_a_tensorboard_file_that_cannot_grow_is_an_error_and_no_hang():
    resource = pytest.importorskip("resource")
    run, limits = Run.create("full", ""), resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(MetricsWriter(run)) as writer:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            with pytest.raises(OSError, match="tfevents"):
                for step in range(100):
                    writer.write(step, 0, dict.fromkeys("abcdefghij", 1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_metrics_stay_readable_with_a_nan_or_a_half_written_line():
    run = Run.create("run", "")
    writer = MetricsWriter(run)
    writer.write(1, 2, {"odd": float("nan")})
    writer.close()
    with run.metrics_path.open("a") as file:
        file.write('{"env_st')
    assert run.metrics == [{"env_step": 1, "train_iter": 2, "odd": None}]


def test_a_name_that_is_taken_gets_a_suffix_and_an_empty_folder_is_used():
    Path("name").mkdir()
    assert [Run.create("name", text).path.name for text in "abc"] == ["name", "name_2", "name_3"]
    assert Path("name/config.yaml").read_text() == "a"


def test_a_folder_that_cannot_be_made_is_explained():
    Path("file").touch()
    with pytest.raises(rlpipe.UsageError, match="Cannot create the run folder"):
        Run.create("file/run", "")


def without_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_flock_trains_resumes_and_keeps_a_second_writer_out(monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    run = rlpipe.resume(rlpipe.train(settings(), steps=8), steps=16)
    assert run.summary["env_step"] == 16
    with run.lock(), pytest.raises(rlpipe.UsageError, match="Another process is writing"):
        rlpipe.resume(run)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_lock_file_from_elsewhere_is_named(monkeypatch):
    without_flock(monkeypatch, errno.ENOSYS)
    run = Run.create("run", "")
    (run.path / ".lock").write_text("1\nanother-machine\n")
    with pytest.raises(rlpipe.UsageError, match=r"delete \S+/run/\.lock"), run.lock():
        pass


def test_a_file_system_without_any_locks_gives_a_warning_and_a_working_run(monkeypatch, caplog):
    without_flock(monkeypatch, errno.ENOLCK)
    assert rlpipe.train(settings(), steps=8).summary["status"] == "finished"
    assert ".lock (No locks available)" in caplog.text
