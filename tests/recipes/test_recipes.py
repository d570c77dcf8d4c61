"""Recipes: which one a run takes, and that a user's works through every command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rlpipe
from rlpipe import UsageError, recipes
from rlpipe.cli import main
from rlpipe.config.dump import as_yaml
from rlpipe.framework import SkipRest, task
from rlpipe.run import Run
from tests.framework.resuming import PPO, STEPS, config, crashed, outcome, start
from tests.kit import build, settings

NOISY = {"recipe": "tests.loops:noisy"}


def printed(capsys, *arguments):
    assert main(["config", *arguments, "--pipeline"]) == 0
    return [line[: line.index(line.split()[0])] + line.split()[0] for line in capsys.readouterr().out.splitlines()]


def test_the_command_prints_all_that_a_run_does_in_order(capsys):
    more = ["--set", "async_mode=true", "--set", "policy.priority=true", "--set", "policy.rnd_exploration.weight=1"]
    assert printed(capsys, "cartpole_dqn", *more) == [
        "interaction_evaluator",
        "Overlap",
        "  eps_greedy_handler",
        "  StepCollector",
        "health_checker",
        "reward_trainer",
        "data_pusher",
        "priority_sampler",
        "OffPolicyLearner",
        "CkptSaver",
    ]
    assert not list(Path().iterdir())


def test_an_algorithm_names_its_recipe_and_a_config_may_name_another(capsys):
    own = ["cartpole_ppo", "--set", "policy.type=tests.loops:NoisyPPO"]
    assert printed(capsys, *own)[1:5] == ["StepCollector", "health_checker", "Noise", "gae_estimator"]
    assert "Noise" not in printed(capsys, *own, "--set", "recipe=on_policy")


def test_a_callers_middleware_go_between_collecting_and_learning():
    def mine(ctx): ...

    steps = recipes.pipeline(*build("dqn"), middleware=[mine])
    assert [type(each).__name__ for each in steps[2:5]] == ["StepCollector", "function", "health_checker"]


@pytest.mark.parametrize(
    ("algo", "recipe", "cause"),
    [
        ("ppo", "onpolicy", "choose from on_policy, off_policy, offline"),
        ("ppo", "tests.loops:absent", "defines no absent"),
        ("ppo", "tests.loops:np", "not a function"),
        ("ppo", "tests.loops:forgets_to_return", "must return a list of middleware, not None"),
        ("ppo", "off_policy", "has no policy.other.replay_buffer"),
        ("dqn", "offline", "needs a dataset"),
        ("ppo", "tests.loops:without_collector", "would never end"),
        ("ppo", "tests.loops:two_evaluators", "both write ctx.eval_output"),
        ("dqn", "on_policy", "learns from replay"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_a_folder_is_made(algo, recipe, cause):
    with pytest.raises(UsageError, match=cause):
        rlpipe.train(settings(algo, {"recipe": recipe}), steps=16, out="run")
    assert not Path("run").exists()


def test_a_job_refuses_a_middleware_without_a_role_before_the_collector():
    def steps(cfg, policy):
        return [lambda ctx: None, *recipes.on_policy(cfg, policy)]

    with pytest.raises(UsageError, match="in a job it needs a role"):
        recipes.pipeline(*build("ppo", {"recipe": steps}), exchanges=True)


def test_a_recipe_may_use_the_default_task():
    def composed(cfg, policy):
        return [task.serial(*recipes.on_policy(cfg, policy)), lambda ctx: setattr(task, "finish", True)]

    run = rlpipe.train(settings("ppo", {"recipe": composed}), steps=80)
    assert (run.summary["env_step"], "multistep_trainer" in run.summary["stage_seconds"]) == (8, True)
    with task.start(), pytest.raises(UsageError, match="composed by another task"):
        rlpipe.train(settings("ppo", {"recipe": composed}), steps=80)


def test_a_loop_that_neither_collects_nor_learns_fails(monkeypatch):
    def skip(ctx):
        raise SkipRest

    monkeypatch.setattr("rlpipe.framework.session.session._MOST_IDLE", 50)
    with pytest.raises(rlpipe.RunError, match="50 iterations in a row made no env step"):
        rlpipe.train(settings("ppo", {"recipe": lambda *parts: [skip, *recipes.on_policy(*parts)]}), steps=80)


def test_a_run_that_a_middleware_has_solved_stays_solved():
    def solve(ctx):
        task.finish = task.solved = ctx.env_step == 16

    run = rlpipe.train(settings("ppo"), steps=80, middleware=[solve])
    assert rlpipe.resume(run, middleware=[solve]).summary.items() >= {"status": "solved", "env_step": 16}.items()


@pytest.mark.slow
def test_a_users_recipe_resumes_exactly_and_cannot_be_swapped():
    rlpipe.train(config(PPO), out="plain")
    rlpipe.train(config(PPO, NOISY), out="whole")
    broken = crashed(config(PPO, NOISY), 96)
    with pytest.raises(UsageError, match=r"has recipe tests\.loops:noisy"):
        rlpipe.resume(broken, overrides={"recipe": "on_policy"})
    rlpipe.resume(broken)
    assert outcome("broken") == outcome("whole")
    assert outcome("whole")["weights"]["last.safetensors"][0] != outcome("plain")["weights"]["last.safetensors"][0]


@pytest.mark.slow
def test_a_recipe_is_found_again_from_another_folder():
    Path("project").mkdir()
    Path("project/mine.py").write_text(
        "from tests.loops import noisy\n\ndef loop(cfg, policy): return noisy(cfg, policy)"
    )
    Path("project/ppo.yaml").write_text(as_yaml(config(PPO, {"recipe": "mine:loop"})))
    command = [sys.executable, "-m", "rlpipe"]
    subprocess.run([*command, "train", "ppo.yaml", "--steps", "32", "--out", "run"], cwd="project", check=True)
    subprocess.run([*command, "resume", "project/run", "--steps", "64"], check=True)
    assert json.loads(Path("project/run/summary.json").read_text())["noise_calls"] == 4


@pytest.mark.slow
def test_a_users_recipe_sweeps():
    rlpipe.sweep(config(PPO, NOISY), seeds=[0, 1], steps=32, out="sweep", jobs=2)
    assert [json.loads(path.read_text())["noise_calls"] for path in Path("sweep").rglob("summary.json")] == [2, 2]


@pytest.mark.slow
def test_in_a_job_its_middleware_without_a_role_run_once_on_the_learner():
    run = rlpipe.train(config(PPO, NOISY), steps=64, collectors=1)
    assert run.summary["noise_calls"] == 4
    assert any("eval_return" in row for row in run.metrics)


@pytest.mark.slow
def test_a_users_recipe_runs_on_two_ranks(stack):
    processes = start(stack, config(PPO, NOISY), "run", ranks=2)
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
    assert Run.open("run").summary["noise_calls"] == STEPS // 32
    first, second = (Path(f"heard_{rank}.json").read_text() for rank in range(2))
    assert first == second != "[]", "every rank hears of each evaluation"
