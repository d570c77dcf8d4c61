"""Runs that differ in what no config holds are kept apart in a report, and their seeds stay together."""

import re
from pathlib import Path

import pytest

import rlpipe
from rlpipe.framework import middleware as mw
from rlpipe.model import DQN
from rlpipe.recipes import pipeline
from rlpipe.tools.report.groups import find_runs, read_groups
from rlpipe.tools.report.scores import compare, task_of
from tests.kit import build, counters, run, settings
from tests.toys import Counter


def compared():
    return compare(read_groups(find_runs([Path("all")])))


def labels():
    return [(re.sub(r"#\w+", "#", row.label), row.runs) for row in compared().rows]


def train(arguments, values):
    """Train two seeds with the last value, and one with each other."""
    for value in values:
        for seed in range(2 if value == values[-1] else 1):
            rlpipe.train(
                settings("dqn", {"snapshot.enabled": False}),
                steps=8,
                seed=seed,
                out=f"all/{value}/{seed}",
                **arguments(value),
            )


def bonus(size):
    def add_bonus(ctx):
        ctx.trajectories.reward += size

    return add_bonus


def test_two_env_lambdas_are_two_tasks():
    train(lambda length: {"env": lambda: Counter(length)}, [2, 3])
    assert labels() == [("env_id <lambda>#", 1), ("env_id <lambda>#", 2)]
    assert len({task_of(group[0]) for group in compared().groups}) == 2


def test_middleware_and_its_values_set_runs_apart():
    train(lambda size: {"middleware": [bonus(size)] if size else []}, [0, 1, 2])
    assert labels() == [("no middleware", 1), ("middleware add_bonus#", 1), ("middleware add_bonus#", 2)]


def test_a_model_sets_runs_apart_by_its_shape_and_not_its_weights():
    train(lambda width: {"model": DQN(1, 2, encoder_hidden_size_list=[width]) if width else None}, [0, 4, 8])
    assert labels() == [("no model", 1), ("model DQN#", 1), ("model DQN#", 2)]


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_a_scripts_own_list_sets_runs_apart(algo):
    for extra in range(2):
        for seed in range(1 + extra):
            cfg, policy = build(algo, {"seed": seed, "exp_name": f"all/{extra}/{seed}"})
            run(*pipeline(cfg, policy), *([mw.termination_checker(max_train_iter=9)] if extra else []))
    (plain, plain_runs), (more, more_runs) = labels()
    assert (plain, plain_runs, more_runs) == ("middleware append#", 1, 2)  # `run` adds a list's append
    assert re.fullmatch(r"middleware rlpipe:\w+# \+ append#", more)


def test_a_scripts_own_envs_set_runs_apart():
    for length in (2, 3):
        cfg, policy = build("ppo", {"exp_name": f"all/{length}"})
        run(mw.StepCollector(cfg, policy.collect_mode, counters(length, length)))
    assert [label for label, _ in labels()] == ["made_by Counter#"] * 2


def test_runs_of_an_earlier_release_are_kept_apart_by_their_arguments_and_flagged():
    train(lambda size: {"middleware": [bonus(size)] if size else []}, [0, 1])
    for path in Path("all").glob("*/*/fingerprints.json"):
        path.unlink()
    assert labels() == [("no middleware", 1), ("middleware (not recorded)", 2)]
    assert "its runs may differ in their middleware" in compared().rows[1].flags
