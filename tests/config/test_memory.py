"""What cannot fit in memory is refused at the start."""

from pathlib import Path

import numpy as np
import pytest

from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.data import Batch, ReplayBuffer, memory
from tests.memory import allocated_bytes


@pytest.fixture
def one_gibibyte(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**30)


def transition(obs, next_obs):
    flag = np.zeros((1, 1), bool)
    zero = np.zeros((1, 1), np.int64)
    fields = {"action": zero, "reward": zero, "stream": zero, "terminated": flag, "truncated": flag}
    return Batch(fields, obs=obs[None, None], next_obs=next_obs[None, None])


@pytest.mark.parametrize(
    ("preset", "key", "what"),
    [
        ("cartpole_dqn", "policy.other.replay_buffer.replay_buffer_size", "replay buffer"),
        ("cartpole_ppg", "policy.other.replay_buffer.value.replay_buffer_size", "replay buffer"),
        ("cartpole_ppo", "policy.collect.n_sample", "rollout"),
    ],
)
def test_train_refuses_with_the_figure_and_writes_nothing(preset, key, what, capsys):
    assert main(["train", preset, "--set", f"{key}=1e13"]) == 2
    assert f"error: A {what} of 10,000,000,000,000 transitions needs at least " in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_the_observations_count_before_the_first_step(one_gibibyte, capsys):
    arguments = ["--algo", "dqn", "--env", "FrozenLake8x8-v1", "--steps", "8"]
    assert main(["train", *arguments, "--set", "policy.other.replay_buffer.replay_buffer_size=2e7"]) == 2
    assert "GiB of memory, but this process can have 1.0 GiB; lower replay_buffer_size" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_a_stack_costs_one_frame_and_any_other_image_all_of_it(one_gibibyte):
    frames = np.random.default_rng(0).integers(256, size=(8, 84, 84), dtype=np.uint8)
    stacks = ReplayBuffer(100_000)
    stacks.push(transition(frames[:4], frames[1:5]))
    assert allocated_bytes(stacks) == pytest.approx(0.664 * 2**30, rel=0.01)
    with pytest.raises(UsageError, match=r"1,000,000 transitions needs at least 6\.6 GiB"):
        ReplayBuffer(1_000_000).push(transition(frames[:4], frames[1:5]))
    with pytest.raises(UsageError, match=r"100,000 transitions needs at least 2\.6 GiB"):
        ReplayBuffer(100_000).push(transition(frames[:4], frames[4:]))


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096", "other/memory.max": "1"}),
        ("5:cpu:/a\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["version 2, from a parent", "version 1, in a container"],
)
def test_the_tightest_control_group_is_the_limit(groups, limits, tmp_path):
    assert 2**28 < memory.memory_limit(tmp_path) < 2**50
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.memory_limit(tmp_path) == 4096
