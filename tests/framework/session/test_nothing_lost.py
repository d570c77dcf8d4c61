"""The default weights are the best for the present task, and no command destroys weights or metrics."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.config import load_config
from rlpipe.config.dump import as_yaml
from rlpipe.framework import Task
from rlpipe.framework.middleware import CkptSaver, StepCollector, interaction_evaluator
from rlpipe.recipes import pipeline
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from tests.framework.resuming import DQN, PPO, at_step, config, crashed, outcome
from tests.kit import build, counters, mean_return, run, same_weights, settings

FORMAT1 = Path(__file__).parents[2] / "run" / "format1"


def header(path, name):
    return load_weights(Path(path, "ckpt", f"{name}.safetensors"))[1]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_the_default_weights_of_a_short_default_run_are_trained():
    result = rlpipe.train({"env": {"env_id": "CartPole-v1"}, "policy": {"type": "ppo"}}, steps=6000)
    assert header(result.path, "best")["env_step"] == 6144
    assert mean_return(result) > 100


@pytest.mark.parametrize(("eval_freq", "expected"), [(1000, [0, 3]), (2, [0, 2, 3]), (0, [])])
def test_a_run_ends_with_an_evaluation(eval_freq, expected):
    result = rlpipe.train(settings("ppo", {"policy.eval.evaluator.eval_freq": eval_freq}), steps=24)
    for _ in range(2):  # resuming a run that has ended repeats nothing
        assert [row["train_iter"] for row in result.metrics if "eval_return" in row] == expected
        rlpipe.resume(result)
    assert same_weights(*(rlpipe.load_policy(result, checkpoint=name).policy.weights() for name in (None, "last")))


@pytest.mark.parametrize("overrides", [{"env.kwargs.length": 2}, {"env.max_evaluator_steps": 2}])
def test_best_fits_the_present_task_and_the_old_one_is_kept(overrides):
    result = rlpipe.train(settings("ppo", {"env.stop_value": 3}), steps=16, out="run")
    old = (result.path / "ckpt" / "best.safetensors").read_bytes()
    rlpipe.resume(result, steps=32, overrides=overrides)
    rlpipe.resume(result, steps=48)
    assert (header("run", "best")["eval_return"], header("run", "best")["env_step"]) == (2, 48)
    assert (result.summary["status"], result.summary["best_eval_return"]) == ("finished", 2)
    assert [each.read_bytes() for each in Path("run/superseded").glob("*/ckpt/best.safetensors")] == [old]


@pytest.mark.slow
def test_a_run_that_could_write_no_snapshot_keeps_its_weights_through_a_resume():
    Path("big.yaml").write_text(as_yaml(settings("dqn", {"policy.other.replay_buffer.replay_buffer_size": 10**5})))
    limited = 'ulimit -f 500; exec "$0" -m rlpipe train big.yaml --steps 80 --out run'
    assert subprocess.run(["sh", "-c", limited, sys.executable]).returncode == 1
    before = outcome("run")
    with pytest.raises(UsageError, match="has no snapshot to resume from"):
        rlpipe.resume("run", steps=160)
    assert outcome("run") == before and header("run", "last")["env_step"] == 80


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_what_a_resume_goes_back_on_is_set_aside(has_snapshot):
    cfg = config(PPO, {"snapshot.every_seconds": None})
    if has_snapshot:
        rlpipe.train(cfg, steps=32, out="broken")
    broken = crashed(cfg, 400)
    last, metrics = broken.weights_path("last").read_bytes(), broken.metrics_path.read_bytes()
    assert rlpipe.resume(broken, steps=48).summary["env_step"] == header("broken", "last")["env_step"] == 48
    assert [each.read_bytes() for each in Path("broken/superseded").glob("*/ckpt/last.safetensors")] == [last]
    assert [each.read_bytes() for each in Path("broken/superseded").glob("*/metrics.jsonl")].count(metrics) == 1


def test_a_second_run_into_one_save_dir_keeps_the_first_ones_weights():
    policies = []
    for seed in (0, 1):
        cfg, policy = build("ppo", {"seed": seed})
        run(StepCollector(cfg, policy.collect_mode, counters(3)), CkptSaver(policy, "weights"))
        policies.append(policy)
    for folder, policy in zip(("weights/superseded/1", "weights"), policies, strict=True):
        assert same_weights(rlpipe.load_policy(folder).policy.weights(), policy.weights())


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stored", [False, True], ids=["new", "format 1"])
@pytest.mark.parametrize(
    ("old", "new", "key"),
    [("CartPole-v1", "CartPole-v0", "env.env_id"), ("dueling: true", "dueling: false", "policy.model.dueling")],
)
def test_an_edit_of_the_config_is_treated_as_an_override_is(stored, old, new, key, caplog):
    caplog.set_level(logging.INFO)
    path = Path(shutil.copytree(FORMAT1 / "dqn", "run")) if stored else rlpipe.train(config(DQN), steps=96).path
    text = (path / "config.yaml").read_text()
    (path / "config.yaml").write_text(text.replace(old, new))
    with pytest.raises(UsageError, match=f"has {key} .* cannot go on with"):
        rlpipe.resume(path, steps=240)
    (path / "config.yaml").write_text(text.replace("discount_factor: 0.99", "discount_factor: 0.5"))
    rlpipe.resume(path, steps=240)
    assert "policy.discount_factor changes from 0.99 to 0.5" in caplog.messages


def test_a_run_whose_folder_is_moved_loses_no_metrics_and_no_state(caplog):
    cfg = config(DQN, {"max_env_step": 320})
    whole = rlpipe.train(cfg, out="whole")
    with at_step(96, lambda: os.rename("first", "second")):  # noqa: PTH104
        rest = rlpipe.train(cfg, out="first")
    (warning,) = warnings(caplog)
    assert "removed, moved or replaced" in warning
    assert len(Run(Path("second")).metrics + rest.metrics) == len(whole.metrics)
    assert same_weights(*(load_weights(run.weights_path("last"))[0] for run in (rest, whole)))


def test_a_run_whose_folder_is_removed_says_so_and_can_still_be_resumed(caplog):
    cfg = config(DQN, {"max_env_step": 160})
    with at_step(96, lambda: shutil.rmtree("run")):
        rlpipe.train(cfg, out="run")
    (warning,) = warnings(caplog)
    assert "removed, moved or replaced" in warning
    assert rlpipe.resume("run", steps=192).summary["env_step"] == Run(Path("run")).metrics[-1]["env_step"] == 192


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"policy.random_collect_size": 100}, "random_collect_size, 100"),
        ({"policy.learn.batch_size": 99}, "size is 99"),
    ],
)
def test_a_budget_too_short_for_an_update_is_warned_of(overrides, cause, caplog):
    rlpipe.train(settings("dqn", overrides), steps=16)
    (warning,) = warnings(caplog)
    assert "with no update" in warning and cause in warning


def test_best_stays_the_default_through_a_change_that_leaves_its_score_alone():
    result = rlpipe.train(config(DQN), out="run")
    before, weights = header("run", "best"), rlpipe.load_policy(result).policy.weights()
    assert before["env_step"] < result.summary["env_step"]
    rlpipe.resume(result, overrides={"env.kwargs.render_mode": "rgb_array"})
    assert same_weights(rlpipe.load_policy(result).policy.weights(), weights)
    assert header("run", "best")["eval_return"] == result.summary["best_eval_return"] == before["eval_return"]


def test_the_best_of_a_format_1_run_is_scored_again_after_an_edit_that_cannot_be_noticed():
    path = Path(shutil.copytree(FORMAT1 / "dqn", "run"), "config.yaml")
    path.write_text(as_yaml(load_config(path, {"env.kwargs": {"max_episode_steps": 5}})))
    assert rlpipe.resume("run", steps=240).summary["best_eval_return"] == header("run", "best")["eval_return"] == 5


def test_the_summary_counts_a_best_from_after_the_snapshot():
    result = rlpipe.train(config(PPO, {"policy.eval.evaluator.eval_freq": 1000}), steps=64, out="run")
    best = load_weights(result.weights_path("best"))[1]
    assert best["env_step"] == 64, "it is from the final evaluation"
    assert rlpipe.resume(result).summary["best_eval_return"] == best["eval_return"]


def test_a_script_that_runs_its_task_in_parts_is_not_ended_by_a_closing_evaluation(monkeypatch):
    def script(parts):
        cfg, policy = build("ppo", {"env.stop_value": 1, "exp_name": "run", "max_env_step": 24})
        evaluator = interaction_evaluator(cfg, policy.eval_mode, counters(3))
        evaluator.load_state_dict(
            evaluator.state_dict() | {"last": 0, "scored_at": 0}
        )  # past the evaluation at the start
        with Task().start() as task:
            for each in (evaluator, *list(pipeline(cfg, policy))[1:]):
                task.use(each)
            for steps in parts:
                task.run(steps)
        return [row["env_step"] for row in Run.open("run").metrics if "eval_return" in row]

    assert script([1, 1, 1, 1]) == [8, 16, 24]
    monkeypatch.setenv("RLPIPE_RESUME", "run")
    assert script([1, 1]) == [8, 16, 24]
