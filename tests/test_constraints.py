"""Limits on costs: the multiplier, what is learned from, and which weights count as best or as solved."""

from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe import UsageError
from rlpipe.framework import current_task
from rlpipe.framework import middleware as mw
from rlpipe.framework.context import Evaluation
from rlpipe.framework.middleware.lagrange import _Controller
from rlpipe.policy.constraints import LagrangeSettings
from rlpipe.recipes import collection, pipeline
from rlpipe.run import Run
from tests.experts import Throttle
from tests.kit import build, run, same_weights, settings

UNEVALUATED = {"policy.eval.evaluator.eval_freq": 0}


def limited(limit, **more):
    return {"env.env_id": Throttle, "policy.constraints": {"fuel": limit}, **more}


def penalties(algo, limit, steps=3):
    overrides = limited(limit, **UNEVALUATED, **({"policy.random_collect_size": 0} if algo == "sac" else {}))
    parts = pipeline(*build(algo, overrides))
    (penalty,) = (each for each in parts if isinstance(each, mw.lagrange_penalty))
    return penalty, run(*parts, steps=steps)[-1]


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_what_is_learned_from_is_the_reward_less_the_present_multiplier_times_the_cost(algo):
    penalty, ctx = penalties(algo, 1)
    fuel, multiplier = ctx.train_data.info.fuel, penalty.multipliers["fuel"]
    assert multiplier > 0
    assert ctx.train_data.reward == pytest.approx(np.sqrt(fuel) - multiplier * fuel, abs=1e-6)


def test_a_multiplier_stays_zero_while_costs_are_under_the_limit():
    assert penalties("ppo", 21)[0].multipliers == {"fuel": 0}


@pytest.mark.parametrize(("greedy_cost", "is_penalized"), [(0, False), (100, True)])
def test_the_multiplier_follows_what_the_greedy_policy_costs(greedy_cost, is_penalized):
    """Training episodes cost about 10."""

    def evaluate(ctx):
        ctx.eval_output = Evaluation([0], [4], ctx.env_step, ctx.train_iter, {}, {"fuel": greedy_cost})

    cfg, policy = build("ppo", limited(30 if is_penalized else 5))
    penalty = mw.lagrange_penalty(cfg)
    run(*collection(cfg, policy), penalty, evaluate, steps=6)
    assert (penalty.multipliers["fuel"] > 0) == is_penalized


def test_a_small_excess_that_lasts_ends_up_moving_the_multiplier_as_fast_as_a_large_one():
    def last_rise(cost):
        controller = _Controller()
        for _ in range(20):
            before = controller.integral
            controller.follow(cost, 1, 100, 0.5, LagrangeSettings(ki=0.1))
        return controller.integral - before

    assert last_rise(105) == pytest.approx(last_rise(500)) == pytest.approx(0.05)


def test_the_unit_of_a_cost_does_not_matter():
    runs = [rlpipe.train(settings("ppo", limited(2 * x, **{"env.kwargs.unit": x})), steps=64) for x in (1, 2**20)]
    assert same_weights(*(rlpipe.load_policy(each, checkpoint="last").policy.weights() for each in runs))


def best_of(results, overrides):
    """The summary after evaluations with these returns and costs."""
    cfg, policy = build("ppo", {"env.env_id": "tests.shop:Shop", "env.info_keys.cost": "sum", **overrides})

    def evaluate(ctx):
        score, cost = results[ctx.total_step]
        ctx.eval_output = Evaluation([score], [1], 0, 1, policy.weights(), {"cost": cost})

    def note_folder(ctx):
        folders.append(current_task().run_path)

    folders = []
    run(evaluate, mw.CkptSaver(cfg, policy), note_folder, steps=len(results))
    return Run(folders[0]).summary["best_eval_return"]


@pytest.mark.parametrize(
    ("results", "overrides", "best"),
    [
        ([(10, 20), (15, 40)], {"policy.constraints": {"cost": 25}}, 10),
        ([(15, 40), (10, 20), (12, 25), (11, 3)], {"policy.constraints": {"cost": 25}}, 12),
        ([(15, 40), (10, 30), (20, 50)], {"policy.constraints": {"cost": 25}}, 10),
        ([(15, 40), (10, 50), (20, 30)], {"checkpoint.best_by": "eval_info/cost"}, 10),
        ([(15, 40), (10, 30), (20, 50)], {"checkpoint.best_by": "-eval_info/cost"}, 10),
    ],
)
def test_best_respects_the_limit_and_then_the_chosen_metric(results, overrides, best):
    assert best_of(results, overrides) == best


def test_a_limit_that_no_evaluation_met_is_not_solved_and_is_in_the_verdict_and_the_report():
    overrides = {"env.env_id": "tests.shop:Shop", "policy.constraints": {"cost": 14}, "env.stop_value": -1}
    result = rlpipe.train(settings("ppo", overrides), steps=16)  # each episode costs 15
    assert result.summary["status"] == "finished"
    assert result.verdict.findings[0].code == "limit_not_met"
    assert "cost 15.0, over its limit of 14.0" in result.verdict.findings[0].evidence
    assert {"episode_info/cost", "cost_limit", "cost_multiplier"} <= {name for row in result.metrics for name in row}
    assert "<td>cost</td><td>14.0</td><td>15.0</td><td>no</td>" in rlpipe.report(result)[0].read_text()

    resumed = rlpipe.resume(result, steps=32, overrides={"policy.constraints.cost": 15})
    assert resumed.summary["status"] == "solved"
    assert "limit_not_met" not in [each.code for each in resumed.verdict.findings]


class Gamble(Throttle):
    def step(self, action):
        return *super().step(action)[:4], {"fuel": self.np_random.normal(1)}


@pytest.mark.parametrize(("limit", "episodes"), [(4, 40), (100, 10)])
def test_a_cost_near_its_limit_is_measured_on_more_episodes(limit, episodes):
    overrides = {"env.env_id": Gamble, "env.n_evaluator_episode": 10, "policy.eval.evaluator.confirm_episodes": 40}
    (ctx,) = run(*pipeline(*build("ppo", limited(limit) | overrides)))
    assert len(ctx.eval_output.returns) == episodes


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("ppo", {"policy.constraints": {"fule": 1}}, "'fule', but no info .* it has .*fuel"),
        ("ppo", {"env.info_keys": {"fuel": "max"}}, "limits the sum of fuel"),
        ("sac", {"policy.nstep": 2}, "set nstep to 1"),
        ("td3", {}, r"policy\.constraints is not a setting"),
        ("ppo", {"env.kwargs.unit": float("nan")}, "The cost info..fuel.. is nan"),
        ("ppo", {"checkpoint.best_by": "eval_info/speed"}, "best_by is eval_info/speed, but an evaluation has .*fuel"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(algo, overrides, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings(algo, limited(1) | overrides), steps=8, out="run")
    assert not Path("run").exists()


def test_a_script_that_would_ignore_its_constraints_is_refused():
    cfg, policy = build("ppo", limited(1))
    with pytest.raises(UsageError, match="add lagrange_penalty"):
        run(*(each for each in pipeline(cfg, policy) if not isinstance(each, mw.lagrange_penalty)))


@pytest.mark.slow
def test_ppo_spends_its_limit_and_no_more():
    """Unconstrained it would burn 20. With 4, the most that it can earn is 4."""
    overrides = limited(4, **{"policy.collect.n_sample": 256})
    result = rlpipe.evaluate(rlpipe.train({"policy": {"type": "ppo"}}, overrides=overrides, steps=40_000), episodes=1)
    assert result.info["fuel"] <= 4 and result.mean_return > 3.6
