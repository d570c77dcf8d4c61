"""Signals, damage and a full disk never cost the last good snapshot."""

import errno
import itertools
import json
import logging
import os
import pickle
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rlpipe
from rlpipe import RunError, UsageError, resume
from rlpipe.cli import main
from rlpipe.config.schema import SnapshotSettings
from rlpipe.framework.session.recovery import Snapshots
from rlpipe.run import Run
from rlpipe.run.snapshot import slots
from rlpipe.run.tensorfile import read_tensors, write_tensors
from rlpipe.utils.signals import Stopped
from tests.framework.resuming import DQN, at_step, config, crashed, newest_slot, outcome

CFG = config(DQN, {"max_env_step": 160})
RARELY = {"snapshot.every_seconds": 1e6}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return outcome(rlpipe.train(CFG, out=tmp_path_factory.mktemp("whole")).path)


@pytest.fixture(autouse=True)
def with_log_and_small_chunks(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rlpipe")
    monkeypatch.setattr("rlpipe.run.snapshot._SMALL_BYTES", 4000)  # only torch's random state is larger


def resumed_at(caplog):
    return int([line for line in caplog.messages if line.startswith("Resuming at")][-1].split()[-1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_iteration_takes_a_snapshot_and_gives_the_command(number, whole, capfd, caplog):
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop, at_step(96, partial(signal.raise_signal, number)):
        rlpipe.train(CFG, out="my run", overrides=RARELY)
    assert stop.value.code == 128 + number
    assert signal.getsignal(number) is handler
    assert capfd.readouterr().err.endswith(f"To go on:\n  rlpipe resume '{Path('my run').resolve()}'\n")
    assert Run.open("my run").summary["status"] == "stopped"
    resume("my run")
    assert resumed_at(caplog) == 96
    assert outcome("my run") == whole


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Stopped)])
def test_a_second_signal_leaves_at_once_and_the_snapshot_before_stands(number, error, whole, caplog, monkeypatch):
    monkeypatch.setattr("rlpipe.utils.signals._ECHO_SECONDS", 0)

    def twice():
        signal.raise_signal(number)
        signal.raise_signal(number)
        pytest.fail("the second signal did not interrupt")

    with pytest.raises(error), at_step(96, twice):
        rlpipe.train(CFG, out="run")
    resume("run")
    assert resumed_at(caplog) == 80
    assert outcome("run") == whole


@pytest.mark.skipif(os.name != "posix", reason="it needs a broken pipe")
def test_ctrl_c_takes_its_snapshot_though_it_has_also_ended_the_reader_of_stderr(stack, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    stack.callback(os.close, writer)
    stack.callback(os.close, stderr := os.dup(2))

    def interrupt():
        os.dup2(writer, 2)
        stream = SimpleNamespace(write=lambda text: os.write(2, text.encode()), flush=lambda: None, fileno=lambda: 2)
        monkeypatch.setattr(sys, "stderr", stream)
        signal.raise_signal(signal.SIGINT)

    try:
        with pytest.raises(Stopped), at_step(96, interrupt):
            rlpipe.train(CFG, out="run", overrides=RARELY)
    finally:
        os.dup2(stderr, 2)
    assert newest_slot("run").read()["ctx"]["env_step"] == 96


def flip(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "flipped": lambda data: flip(data, len(data) - 20),
    "version flipped": lambda data: flip(data, data.index(b'format\\": 2') + 10, bit=1),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [*(("state.*", name) for name in DAMAGE), ("chunks/*", "truncated"), ("chunks/*", "flipped")],
)
def test_a_damaged_file_is_named_and_the_snapshot_before_is_used(pattern, damage, whole, caplog):
    crashed(CFG, 112)
    path = next(newest_slot("broken").path.parent.glob(pattern))
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    resume("broken")
    assert f"{path.resolve()} is damaged" in caplog.text
    assert resumed_at(caplog) == 80
    assert outcome("broken") == whole
    assert [slot.read()["ctx"]["env_step"] for slot in slots(Path("broken"), 0)] == [144, 160]


def test_with_both_snapshots_damaged_each_is_named_and_nothing_is_touched(capsys):
    crashed(CFG, 112)
    before, paths = outcome("broken"), list(Path("broken").resolve().glob("snapshot/*/*/state.*"))
    for path in paths:
        path.write_bytes(b"")
    assert main(["resume", "broken"]) == 2
    message = capsys.readouterr().err
    assert len(paths) == 2 and all(str(path) in message for path in paths)
    assert outcome("broken") == before


def test_damaged_weights_do_not_stop_a_resume(caplog):
    best = crashed(CFG, 112).weights_path("best")
    best.write_bytes(b"")
    assert resume("broken", steps=320).summary["status"] == "finished"
    assert f"{best} is damaged" in caplog.text
    rlpipe.load_policy("broken", checkpoint="best")


@pytest.mark.parametrize("name", ["state.safetensors", "origin.json"])
def test_a_newer_format_is_refused_by_name_rather_than_passed_over(name):
    crashed(CFG, 64)
    if name == "origin.json":
        path = Path("broken", name)
        path.write_text(json.dumps({**json.loads(path.read_text()), "format": 3}))
    else:
        tensors, header = read_tensors(path := newest_slot("broken").path)
        write_tensors(path, tensors, {**header, "format": 3})
    with pytest.raises(UsageError, match=f"{path} has format 3, .* upgrade rlpipe"):
        resume("broken")


@contextmanager
def full_disk(monkeypatch, spares):
    """Files get no space, but for those whose path has one of the words in `spares`."""

    def replace(path, target, original=Path.replace):
        if not any(word in path.parts or word in path.name for word in spares):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(path, target)

    with monkeypatch.context() as patch:
        yield lambda: patch.setattr(Path, "replace", replace)


@pytest.mark.parametrize(("spares", "error"), [((), OSError), (("ckpt", "summary"), RunError)])
def test_a_full_disk_fails_the_run_aloud_and_keeps_the_last_snapshot(spares, error, whole, monkeypatch, caplog):
    with full_disk(monkeypatch, spares) as fill, at_step(96, fill), pytest.raises(error, match="space"):
        rlpipe.train(CFG, out="run")
    assert "No snapshot was taken" in caplog.text
    assert not list(Path("run").rglob("*.tmp"))
    resume("run")
    assert resumed_at(caplog) == 80
    assert outcome("run") == whole


def test_nothing_is_unpickled(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("something was unpickled")

    crashed(CFG, 96)
    for module, name in (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load"):
        monkeypatch.setattr(module, name, refuse)
    rlpipe.load_policy(resume("broken"))

    path = Path("broken/ckpt/best.safetensors")
    path.write_bytes(b"cos\nmkdir\n(S'unpickled'\ntR.")
    newest_slot("broken").path.write_bytes(path.read_bytes())
    with pytest.raises(UsageError, match="is damaged"):
        rlpipe.load_policy(path)
    resume("broken")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(("every_seconds", "cost", "pause"), [(None, 0.5, 60), (None, 4, 200), (5, 4, 5)])
def test_by_default_the_pause_grows_with_the_cost(every_seconds, cost, pause, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr("rlpipe.framework.session.recovery.time", clock)

    def gather():
        clock.now += cost
        return {}

    snapshots = Snapshots(Path(), SnapshotSettings(every_seconds=every_seconds), SimpleNamespace(gather=gather))
    assert snapshots.take({})
    for waited in itertools.count():
        clock.now = cost + waited
        if snapshots.due:
            break
    assert (waited, snapshots.seconds) == (pause, cost)
