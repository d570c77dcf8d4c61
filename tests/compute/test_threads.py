"""A second core, and how threads wait, change an update's speed and nothing else."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlpipe.compute import threads
from rlpipe.compute.threads import SecondCore, SpinControl, torch_threads
from rlpipe.data import Batch
from rlpipe.policy import DQNPolicy, SACPolicy
from rlpipe.utils.machine import usable_cores
from tests.compute.helpers import Taped
from tests.kit import same_weights

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def shares_at(monkeypatch, seconds_when_shared, calls=2000):
    """Which calls used two threads, on a clock by which one thread takes a millisecond."""
    clock, shared, core = [1.0], [], SecondCore()
    monkeypatch.setattr(threads, "perf_counter", lambda: clock[0])

    def work(shares):
        shared.append(shares)
        clock[0] += seconds_when_shared(len(shared)) if shares else 0.001

    core.is_allowed, run = True, core.sharing(work)
    for _ in range(calls):
        run()
    return np.array(shared), clock[0] - 1


def test_a_free_core_is_used(monkeypatch):
    shared, _ = shares_at(monkeypatch, lambda call: 0.0006)
    assert shared.mean() > 0.99


def test_a_busy_core_is_left_alone_until_it_is_free(monkeypatch):
    shared, seconds = shares_at(monkeypatch, lambda call: 0.02 if call < 3000 else 0.0006, 5000)
    assert shared[:3000].sum() <= 6 and shared[4000:].mean() > 0.99 and seconds < 5


def pauses_after(monkeypatch, updates, count=2):
    """The pauses that updates cause, each given as its seconds by the wall clock and on a core."""
    wall, cpu, pauses, control = [1.0], [0.0], [], SpinControl()
    monkeypatch.setattr(threads, "perf_counter", lambda: wall[0])
    monkeypatch.setattr(threads, "thread_time", lambda: cpu[0])
    monkeypatch.setattr(threads, "pause_spinning", pauses.append)
    for seconds, on_core in updates:
        with torch_threads(count), control.watching():
            wall[0] += seconds
            cpu[0] += on_core
    return pauses


def test_spinning_goes_on_while_the_cores_are_free(monkeypatch):
    assert pauses_after(monkeypatch, [(0.02, 0.018)] * 100) == []


def test_spinning_pauses_on_a_busy_machine_and_is_tried_again(monkeypatch):
    """Each pause is 30 times the 0.04 s that were lost, so three begin within 3.5 s."""
    assert pauses_after(monkeypatch, [(0.07, 0.03)] * 50) == pytest.approx([1.2] * 3)


def test_a_long_stall_makes_no_long_pause(monkeypatch):
    assert pauses_after(monkeypatch, [(3600, 0.02)]) == [10]


def test_one_thread_has_no_spinning_to_pause(monkeypatch):
    assert pauses_after(monkeypatch, [(0.07, 0.03)], count=1) == []


SPINNING = """
import os, threading, time
from pathlib import Path
import torch
from rlpipe.compute import threads

def thread_ids():
    return set(os.listdir("/proc/self/task"))

def worker_sleeps():
    torch.ones(2**20).exp()
    time.sleep(0.05)
    return Path(f"/proc/self/task/{worker}/stat").read_text().rpartition(")")[2].split()[0] == "S"

torch.set_num_threads(2)
before = thread_ids()
torch.ones(2**20).exp()
(worker,) = thread_ids() - before
assert not worker_sleeps()
over = threading.Event()
threads.sleep = over.wait
threads.pause_spinning(60)
while not worker_sleeps():
    pass
over.set()
while worker_sleeps() or thread_ids() != before | {worker}:
    pass
"""


@pytest.mark.skipif(not threads._gnu_openmp() or usable_cores() < 2, reason="it needs GNU OpenMP and two cores")
def test_a_thread_that_would_spin_for_ever_sleeps_during_a_pause_and_only_then():
    env = {**os.environ, "GOMP_SPINCOUNT": "infinite"}
    subprocess.run([sys.executable, "-c", SPINNING], env=env, check=True, timeout=30)


def image_dqn():
    torch.manual_seed(0)
    model = {"obs_shape": [3, 40, 60], "action_shape": 3, "encoder_hidden_size_list": [16, 16, 16, 64]}
    policy, rng = DQNPolicy({"model": model}), np.random.default_rng(0)
    for _ in range(4):
        obs, next_obs = rng.integers(256, size=(2, 32, 3, 40, 60), dtype=np.uint8)
        action, reward = rng.integers(3, size=32), rng.random(32, np.float32)
        rows = Batch(obs=obs, next_obs=next_obs, action=action, reward=reward, terminated=reward > 0.9)
        with torch_threads(2):
            policy.train_on(rows, rng)
    return policy.weights()


def test_a_convolutional_model_pauses_spinning_and_learns_the_same_weights(monkeypatch):
    pauses, pause = [], threads.pause_spinning
    monkeypatch.setattr(threads, "pause_spinning", lambda seconds: (pauses.append(seconds), pause(seconds)))
    monkeypatch.setattr(threads, "thread_time", lambda: 2 * threads.perf_counter())  # it never lacks a core
    idle = image_dqn()
    assert not pauses
    monkeypatch.setattr(threads, "thread_time", lambda: 0.0)
    assert same_weights(image_dqn(), idle) and pauses


def wide_sac(second_core):
    torch.manual_seed(0)
    model = {"obs_shape": 3, "action_shape": 1, "encoder_hidden_size_list": [128, 128]}
    policy, rng = SACPolicy({"compile": True, "model": model}), np.random.default_rng(0)
    policy.compute_backend.threads(2 if second_core else 1, learns=True)
    for _ in range(12):
        obs, next_obs, action = rng.normal(size=(3, 256, 3)).astype(np.float32)
        rows = Batch(obs=obs, next_obs=next_obs, action=action[:, :1], reward=obs[:, 0], terminated=obs[:, 1] > 1)
        with torch_threads(1):
            policy.train_on(rows, rng)
    return policy.weights()


@needs_compiler
def test_weights_are_the_same_on_one_core_on_two_and_beside_a_busy_process(stack, monkeypatch):
    asked, sharing = [], SecondCore.sharing

    def watched(core, function):
        return sharing(core, lambda shares: (asked.append(shares), function(shares)))

    monkeypatch.setattr(SecondCore, "sharing", watched)
    alone = wide_sac(False)
    assert asked and not any(asked)
    assert same_weights(wide_sac(True), alone) and any(asked)
    busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
    stack.callback(busy.kill)
    assert same_weights(wide_sac(True), alone)


@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow at subnormal numbers")
def test_subnormal_numbers_are_zero_inside_compiled_code_alone():
    tiny, half = Batch(x=torch.tensor([2e-38, 1.0])), lambda batch: {"y": batch.x * 0.5}
    assert Taped(compiles=True).on_tensors(half, tiny)["y"].tolist() == [0, 0.5]
    assert half(tiny)["y"][0] > 0
