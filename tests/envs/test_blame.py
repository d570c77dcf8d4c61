"""A failure is put down to the value or the line that caused it."""

import re
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.envs import VectorEnvManager
from tests.envs.batched import Counters
from tests.teams import Roster
from tests.toys import Counter


def replaced(kind, index, change):
    """An env of that class, with one of the five values of each step changed."""

    class Changed(kind):
        def step(self, action):
            values = list(super().step(action))
            values[index] = change(values[index])
            return tuple(values)

    return Changed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (replaced(Counter, 1, lambda _: np.float32([1, -1])), r"The reward of the env is array.* one number.*Linear"),
        (replaced(Counter, 1, lambda _: {"speed": 1}), r"The reward of the env is \{'speed'"),
        (replaced(Counter, 2, lambda _: np.array([True, False])), "The flag terminated of the env is array"),
        (replaced(Roster, 1, lambda rewards: dict.fromkeys(rewards, (1, 2))), "The reward for agent_0 of roster"),
    ],
)
def test_a_vector_of_rewards_or_flags_is_named(env, message):
    (error,) = rlpipe.check_env(env, seconds=0.1).errors
    assert re.search(message, error)


@pytest.mark.parametrize("tensors", [False, True])
def test_a_vector_env_gives_one_reward_for_each_env(tensors):
    def first_step(columns):
        with closing(VectorEnvManager(replaced(Counters, 1, lambda x: x[:, None].repeat(1, columns)), 3)) as envs:
            envs.reset([0, 1, 2], tensors=tensors)
            return envs.step(np.zeros(3, int))

    assert first_step(1).reward.tolist() == [1, 1, 1]
    with pytest.raises(UsageError, match=r"reward of the env has shape \(3, 2\).* each of 3 envs"):
        first_step(2)


def broken(num_envs=None, fault="value"):
    if fault == "type":
        len(3)  # type
    if fault == "import":
        __import__("no_such_simulator")  # import
    np.linspace(0, 1, -1)  # value


gymnasium.register("BrokenConstructor-v0", partial(broken, None))
gymnasium.register("BrokenVectorConstructor-v0", vector_entry_point=broken)


@pytest.mark.parametrize("fault", ["value", "type", "import"])
@pytest.mark.parametrize("env", ["BrokenConstructor-v0", "BrokenVectorConstructor-v0", broken, partial(broken, None)])
def test_check_gives_the_line_at_which_a_constructor_failed(env, fault):
    (error,) = rlpipe.check_env(env, overrides={"env.kwargs.fault": fault}).errors
    line = int(re.search(r"test_blame.py:(\d+)", error)[1])
    assert Path(__file__).read_text().splitlines()[line - 1].endswith(f"# {fault}")
    assert "does not take" not in error


def test_check_gives_the_line_at_which_a_module_or_a_step_failed(monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("half_written.py").write_text("size = 3\nsize / 0\n")
    assert re.search(r"ZeroDivisionError.* at .*half_written.py:2", rlpipe.check_env("half_written:Maze").errors[0])
    assert re.search(r"at .*test_blame.py:\d+", rlpipe.check_env(replaced(Counter, 1, lambda x: x / 0)).errors[0])
