"""Evaluation, and the weights that are saved on the strength of it."""

from pathlib import Path

import pytest

from rlpipe.framework.context import Evaluation
from rlpipe.framework.middleware import (
    CkptSaver,
    StepCollector,
    gae_estimator,
    interaction_evaluator,
    multistep_trainer,
)
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from tests.kit import build, counters, run, same_weights


def evaluator(overrides, *lengths):
    cfg, policy = build("ppo", overrides)
    return interaction_evaluator(cfg, policy.eval_mode, counters(*lengths))


def three_updates(ctx):
    ctx.train_iter += 3


def saved(folder):
    return sorted(path.stem for path in Path(folder, "ckpt").iterdir())


def test_four_episodes_on_envs_of_lengths_1_and_10_have_mean_5_5():
    (ctx,) = run(evaluator({"env.n_evaluator_episode": 4}, 1, 10))
    assert (ctx.eval_value, ctx.eval_output.lengths, ctx.env_step) == (5.5, [1, 1, 10, 10], 0)


def test_fewer_episodes_than_envs():
    assert run(evaluator({"env.n_evaluator_episode": 1}, 4, 1))[0].eval_output.returns == [4]


def test_endless_episodes_are_cut_with_a_warning_and_all_are_played(caplog):
    (ctx,) = run(evaluator({"env.n_evaluator_episode": 4, "env.max_evaluator_steps": 7}, 1, 10**6))
    assert sorted(ctx.eval_output.lengths) == [1, 1, 7, 7]
    assert "cut after 7 steps" in caplog.text


@pytest.mark.parametrize(("freq", "expected"), [(5, [0, 6, 12, 15]), (0, [])])
def test_evaluation_fires_at_0_and_on_crossing_each_multiple(freq, expected):
    contexts = run(evaluator({"policy.eval.evaluator.eval_freq": freq}, 3), three_updates, steps=7)
    assert [ctx.eval_output.train_iter for ctx in contexts if ctx.eval_output] == expected


@pytest.mark.parametrize(("stop", "iterations", "status"), [(3, 1, "solved"), (3.1, 4, "finished")])
def test_reaching_the_stop_value_solves_the_run(stop, iterations, status):
    assert len(run(evaluator({"env.stop_value": stop}, 3), steps=4)) == iterations
    assert (Run.open("run").summary["status"], Run.open("run").summary["best_eval_return"]) == (status, 3)


def test_best_holds_the_weights_that_were_scored():
    def after_the_first_update(ctx):
        if ctx.total_step == 0:
            scored.update(policy.weights())
        else:
            cfg.env.max_evaluator_steps = 1  # so that the closing evaluation scores less

    cfg, policy = build("ppo", {"policy.eval.evaluator.eval_freq": 1})
    scored = {}
    run(
        interaction_evaluator(cfg, policy.eval_mode, counters(3)),
        StepCollector(cfg, policy.collect_mode, counters(3)),
        gae_estimator(cfg, policy.collect_mode),
        multistep_trainer(policy.learn_mode),
        CkptSaver(policy),
        after_the_first_update,
        steps=2,
    )
    (best, header), (last, _) = (load_weights(Run.open("run").weights_path(name)) for name in ("best", "last"))
    assert same_weights(best, scored)
    assert same_weights(last, policy.weights())
    assert not same_weights(best, last)
    assert (header["train_iter"], header["eval_return"]) == (1, 3)


def test_a_worse_evaluation_leaves_best_alone_even_when_the_saver_comes_first():
    cfg, policy = build()

    def score(ctx):
        ctx.eval_output = Evaluation([[-5, -2, -3][ctx.total_step]], [1], 0, ctx.total_step, policy.weights())

    run(CkptSaver(cfg, policy), score, steps=3)
    assert load_weights(Run.open("run").weights_path())[1]["eval_return"] == -2


@pytest.mark.parametrize(
    "make",
    [
        lambda cfg, policy: CkptSaver(policy, cfg.exp_name, train_freq=3),
        lambda cfg, policy: CkptSaver(policy, save_dir=Path(cfg.exp_name), train_freq=3),
        lambda cfg, policy: CkptSaver(cfg, policy, train_freq=3),
        lambda cfg, policy: CkptSaver(policy, train_freq=3),
    ],
)
def test_each_signature_keeps_the_newest_weights_in_the_run_folder_even_when_that_has_a_suffix(make):
    Path("run/taken").mkdir(parents=True)
    cfg, policy = build("ppo", {"checkpoint.keep": 2})
    run(StepCollector(cfg, policy.collect_mode, counters(3)), three_updates, make(cfg, policy), steps=4)
    assert saved("run_2") == ["iteration_12", "iteration_9", "last"]
    assert [path.name for path in Path("run").iterdir()] == ["taken"]


def test_another_save_dir_is_taken_literally():
    run(CkptSaver(build()[1], "elsewhere"))
    assert saved("elsewhere") == ["last"]
