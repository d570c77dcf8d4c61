"""Damaged rows, names that clash with the run's own, and TensorBoard's wall times."""

import shutil
import struct
import time
from contextlib import closing

import pytest
from tensorboardX.proto.event_pb2 import Event

import rlpipe
from rlpipe.framework.middleware import StepCollector
from rlpipe.run import Run
from rlpipe.run.metrics import MetricsWriter
from rlpipe.tools.report.groups import read_groups
from tests import kit

DAMAGED = {
    "number": "12",
    "null": "null",
    "list": "[1]",
    "no counters": '{"x": 1}',
    "null step": '{"env_step": null, "train_iter": 0}',
    "NaN step": '{"env_step": NaN, "train_iter": 0}',
    "huge step": '{"env_step": 1e30, "train_iter": 0}',
    "text": '{"env_step": 1, "train_iter": 0, "wall_seconds": "1"}',
    "huge value": '{"env_step": 1, "train_iter": 0, "loss": 1' + "0" * 400 + "}",
    "deep": "[" * 100_000,
}


def train():
    overrides = {"metrics.every_steps": 8, "policy.eval.evaluator.eval_freq": 0}
    return rlpipe.train(kit.settings("dqn", overrides), steps=16)


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_line_is_skipped_with_a_warning_by_every_reader(name, caplog):
    run = train()
    rows = run.metrics
    with run.metrics_path.open("a") as file:
        file.write(f"{DAMAGED[name]}\n")
    assert run.metrics == rows
    assert f"Skipping line 3 of {run.metrics_path}" in caplog.text
    assert read_groups([run.path])[0][0].curves["loss"].steps.tolist() == [8, 16]
    MetricsWriter(run).close()


@pytest.mark.parametrize("edit", [b"12\n%b", b'{"x": 1}\n%b'])
def test_a_resume_loses_no_row_to_a_line_that_was_inserted(edit):
    run = train()
    run.metrics_path.write_bytes(edit % run.metrics_path.read_bytes())
    assert [row["env_step"] for row in rlpipe.resume(run, steps=32).metrics] == [8, 16, 24, 32]


def test_a_resume_does_not_write_on_from_a_line_that_was_cut():
    run = train()
    run.metrics_path.write_bytes(run.metrics_path.read_bytes()[:-5])
    assert [row["env_step"] for row in rlpipe.resume(run, steps=32).metrics] == [8, 24, 32]


@pytest.mark.parametrize("name", ["env_step", "train_iter", "wall_seconds", "episode_return", "eval_return"])
def test_a_users_metric_is_kept_apart_from_the_runs_own_of_that_name(name, caplog):
    cfg, policy = kit.build("ppo", {"metrics.every_steps": 8})

    def mine(ctx):
        ctx.train_output = {name: -7.0}

    kit.run(StepCollector(cfg, policy.collect_mode, kit.counters(3, 3)), mine, steps=2)
    rows = Run.open("run").metrics
    assert [(row["env_step"], row["train_iter"], row["episode_return"]) for row in rows] == [(8, 0, 3), (16, 0, 3)]
    assert [row[f"user/{name}"] for row in rows] == [-7, -7]
    assert caplog.text.count(f"user/{name}") == 1


def wall_times(run):
    (path,) = (run.path / "tensorboard").iterdir()
    data, times = path.read_bytes(), []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        times += [event.wall_time] if event.summary.value else []
    return times


def test_tensorboards_wall_times_stay_as_they_were_across_resumes():
    run = train()
    first = wall_times(run)
    between = time.time()
    second = wall_times(rlpipe.resume(run, steps=32))
    assert second[:2] == first
    assert between < second[2] <= second[3]
    assert wall_times(rlpipe.resume(run, steps=40))[:4] == second


@pytest.mark.parametrize("damage", ["deleted", "garbage"])
def test_without_the_old_events_wall_times_count_back_from_the_last_write(damage):
    run = Run.create("run", "")
    with closing(MetricsWriter(run)) as writer:
        for step, seconds in enumerate([10, 70, 100]):
            writer.write(step, 0, {"wall_seconds": seconds})
    written = run.metrics_path.stat().st_mtime
    if damage == "deleted":
        shutil.rmtree(run.path / "tensorboard")
    else:
        next((run.path / "tensorboard").iterdir()).write_bytes(b"\xff" * 50)
    MetricsWriter(run).close()
    assert wall_times(run) == pytest.approx([written - 90, written - 30, written], abs=1e-3, rel=0)
