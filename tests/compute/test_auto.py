"""`compile: auto` compiles once a run is long enough, at a point that no clock or cache decides."""

import copy
import logging
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.compute.capture import captured, compiler
from rlpipe.config import load_config
from rlpipe.data import Batch
from rlpipe.utils.errors import RunError
from rlpipe.utils.signals import StopRequest
from tests.compute.helpers import Taped, learn, make
from tests.framework.resuming import DQN, config, outcome
from tests.kit import same_weights

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


@pytest.fixture
def soon(monkeypatch, tmp_path):
    """Compile after some tens of updates of a tiny network, with an empty cache."""
    monkeypatch.setattr(captured, "_BUILD_AFTER", 0.002)
    monkeypatch.setattr(captured, "_NATIVE_AFTER", 0.008)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "rlpipe"


def trained(updates, **options):
    policy = make("dqn", **options)
    for step in range(updates):
        learn("dqn", policy, np.random.default_rng(step))
    return policy


def test_a_short_run_starts_no_compiler(monkeypatch):
    started = []
    monkeypatch.setattr(compiler, "_start", lambda *command, **_: started.append(command))
    run = rlpipe.train(config(DQN))
    assert load_config(run.config_path).policy.compile == "auto" and not started


def test_a_longer_run_is_compiled_and_gives_the_same_weights_whatever_is_cached(soon):
    assert same_weights(trained(12).weights(), trained(12, compile=False).weights())
    cold, warm, plain = trained(80), trained(80), trained(80, compile=False)
    assert len(list(soon.glob("*.so"))) == 1
    assert same_weights(cold.weights(), warm.weights())
    assert not same_weights(cold.weights(), plain.weights())
    torch.testing.assert_close(cold.weights(), plain.weights(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stop", [96, 208, 480])
def test_a_run_resumes_exactly_from_either_side_of_the_switch(stop, soon):
    cfg = config(DQN, {"snapshot.every_seconds": None, "policy.eval.evaluator.eval_freq": 0})
    rlpipe.train(cfg, out="whole")
    rlpipe.resume(rlpipe.train(cfg, steps=stop, out="parts"), steps=640)
    assert list(soon.glob("*.so"))
    assert outcome("parts") == outcome("whole")


def test_without_a_compiler_it_goes_on_with_no_warning(soon, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("CXX", "no-compiler-of-this-name")
    assert same_weights(trained(80).weights(), trained(80, compile=False).weights())
    assert caplog.text.count("Tapes stay uncompiled") == 1 and "WARNING" not in caplog.text


def compiler_that(script, monkeypatch):
    """Name in CXX a compiler that runs a shell script before each build."""
    path = Path("cxx").resolve()
    path.write_text(f'#!/bin/sh\ncase "$*" in *-shared*) {script};; esac\nexec c++ "$@"\n')
    path.chmod(0o700)
    monkeypatch.setenv("CXX", str(path))


def doubles(tapes):
    return tapes.on_tensors(double, Batch(x=torch.ones(2)))["y"].tolist() == [2, 2]


def double(batch):
    return {"y": batch.x * 2}


def test_a_cache_that_cannot_be_written_changes_no_code(soon):
    soon.touch()
    assert doubles(tapes := Taped(compiles=True)) and tapes.compiled


def test_a_cache_that_others_can_write_is_not_used(soon, caplog):
    soon.mkdir()
    soon.chmod(0o777)
    assert doubles(tapes := Taped(compiles=True)) and tapes.compiled
    assert not list(soon.iterdir()) and f"others can write to {soon}" in caplog.text


def test_a_build_that_fails_once_is_made_again(soon, monkeypatch):
    compiler_that("mkdir failed && exit 1", monkeypatch)
    assert doubles(tapes := Taped(compiles=True)) and tapes.compiled and Path("failed").exists()


def test_a_build_that_fails_twice_is_an_error(soon, monkeypatch):
    compiler_that("echo out of memory; exit 1", monkeypatch)
    with pytest.raises(RunError, match=r"set policy\.compile to false.*out of memory"):
        doubles(Taped(compiles=True))


def test_a_compiled_run_does_not_go_on_without_a_compiler(soon, monkeypatch):
    monkeypatch.setenv("CXX", "no-compiler-of-this-name")
    tapes = Taped(compiles=True)
    tapes.history.was_compiled = True
    with pytest.raises(RunError, match="This run used compiled code"):
        doubles(tapes)


def test_a_hung_compiler_is_logged_and_gives_way_to_a_signal(soon, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    for name, seconds in {"_NOTICE_SECONDS": 0, "_GRACE_SECONDS": 0.5, "_BUILD_SECONDS": 20}.items():
        monkeypatch.setattr(compiler, name, seconds, raising=False)
    compiler_that(f"sleep 0.5; kill {os.getpid()}; exec sleep 30", monkeypatch)
    with (stop := StopRequest()).listening(""):
        assert doubles(tapes := Taped(compiles=True))
    assert (stop.signal, tapes.compiled, tapes.reports) == (signal.SIGTERM, False, [])
    assert "Waiting for the C++ compiler" in caplog.text and "runs uncompiled" in caplog.text


def test_a_snapshot_of_an_acting_copy_does_not_put_compiling_off():
    def history(snapshots):
        twin = copy.deepcopy(make("ppo"))
        for _ in range(3):
            twin.collect_mode(Batch(obs=np.zeros((2, 3), np.float32)))
            if snapshots:
                twin.state_dict()
        return twin.compute_backend.state_dict()

    assert history(True) == history(False)


def test_a_build_that_nothing_waits_for_is_ended_and_leaves_no_file(soon):
    library = compiler.Library("template <int N> int f() { return f<N - 1>(); }")
    process = library._process
    assert len(list(soon.iterdir())) == 1
    del library
    assert process.poll() is not None and not list(soon.iterdir())


def test_batches_whose_shape_keeps_changing_are_never_compiled(soon):
    tapes, double = Taped(compiles="auto"), lambda batch: {"y": batch.x * 2}
    for call in range(6000):
        assert tapes.on_tensors(double, Batch(x=torch.ones(1 + call % 20)))["y"].sum() == 2 * (1 + call % 20)
    assert (tapes.compiled, tapes.reports, soon.exists()) == (False, [], False)


def test_each_change_puts_compiling_off(soon):
    def calls_until_compiled(changes):
        tapes, batch = Taped(compiles="auto"), Batch(x=torch.ones(2))
        for factor in range(changes + 1):
            tapes.on_tensors(scale := lambda batch, factor=factor: {"y": batch.x * factor}, batch)
        return next(call for call in range(10**5) if tapes.on_tensors(scale, batch) and tapes.compiled)

    assert calls_until_compiled(1) == pytest.approx(2 * calls_until_compiled(0), abs=3)


def test_a_stored_run_stays_uncompiled_and_on_the_host():
    path = shutil.copytree(Path(__file__).parents[1] / "run/format1/dqn", "run")
    policy = load_config(rlpipe.resume(path, steps=240).config_path).policy
    assert (policy.compile, policy.storage, policy.precision, policy.device) == (False, "host", "fp32", None)
