"""Allocations that really fail: each asks for more than a process can address."""

from pathlib import Path

import numpy as np
import pytest
import torch

import rlpipe
from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from tests.kit import settings


def in_numpy(*_, **__):
    np.empty(2**60, np.uint8)


def in_torch(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("where", "allocate", "setting"),
    [
        ("rlpipe.data.ReplayBuffer.push", in_numpy, "replay_buffer_size"),
        ("rlpipe.data.ReplayBuffer.take", in_numpy, "policy.learn.batch_size"),
        ("rlpipe.policy.algorithms.dqn.DQNPolicy.learn", in_torch, "policy.learn.batch_size"),
        ("rlpipe.policy.algorithms.dqn.DQNPolicy.learn", on_a_gpu, "policy.learn.batch_size"),
        ("rlpipe.envs.managers.base.EnvManager.step", in_numpy, "env.evaluator_env_num"),
        ("tests.toys.Counter.step", in_numpy, "env.evaluator_env_num"),
        ("rlpipe.framework.middleware.collector.check_rollout_fits", in_numpy, "policy.collect.n_sample"),
        ("torch.nn.Linear.__init__", in_torch, "policy.model"),
    ],
)
def test_the_command_names_the_setting_to_lower(where, allocate, setting, monkeypatch, capsys):
    Path("dqn.yaml").write_text(as_yaml(settings()))
    monkeypatch.setattr(where, allocate)
    assert main(["train", "dqn.yaml", "--steps", "16"]) == 1
    advice = capsys.readouterr().err.splitlines()[-1]
    assert advice.startswith("Out of memory while") and setting in advice


def test_a_program_gets_the_original_error_with_a_note(monkeypatch):
    monkeypatch.setattr("rlpipe.data.ReplayBuffer.take", on_a_gpu)
    with pytest.raises(torch.OutOfMemoryError, match=r"lower policy\.learn\.batch_size"):
        rlpipe.train(settings(), steps=16)


def test_a_launcher_repeats_a_workers_advice_and_suspects_memory_after_sigkill(capfd):
    Path("script.py").write_text("import os\nfull = lambda: bytes(2**60)\nkilled = lambda: os.kill(os.getpid(), 9)")
    for function in "full", "killed":
        assert main(["launch", "--main", f"script.{function}"]) == 1
        assert "replay_buffer_size" in capfd.readouterr().err.rpartition("error: ")[2]
