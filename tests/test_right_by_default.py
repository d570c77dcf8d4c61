"""What a run reports, ships and resumes with default settings. The expected values come from the envs' definitions."""

import os
import random
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rlpipe
from rlpipe import UsageError, recipes
from rlpipe.config import load_config
from rlpipe.framework import Evaluation, current_task
from rlpipe.framework.middleware import CkptSaver, middleware
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from rlpipe.utils import Every, set_pkg_seed
from tests.framework.resuming import PPO, config, crashed, outcome
from tests.kit import UNSCALED, build, run, settings


class OneStep(gymnasium.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), self.pay(action), True, False, {}


class Coin(OneStep):
    def pay(self, action):
        return float(self.np_random.random() < 0.5)


class Stall(OneStep):
    action_space, price = Box(-1, 1, (1,)), 1.0

    def pay(self, action):
        return self.price


class Pick(OneStep):
    action_space = Discrete(4)

    def __init__(self, unit=1.0):
        self.unit = unit

    def pay(self, action):
        return self.unit * [20, 20, 50, 20][action]


def updates_of(path):
    return load_weights(path)[1]["train_iter"]


def test_a_stopped_run_ships_its_trained_weights():
    def interrupt(ctx):
        if ctx.env_step == 24:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit):
        rlpipe.train(settings("ppo"), steps=80, out="run", middleware=[interrupt])
    assert (updates_of(Path("run/ckpt/best.safetensors")), updates_of(Run.open("run").weights_path())) == (0, 3)


def test_a_killed_run_ships_the_weights_of_its_snapshot():
    cfg = config(PPO, {"policy.eval.evaluator.eval_freq": 1000, "checkpoint.train_freq": 0})
    assert updates_of(crashed(cfg, 48).weights_path()) > 0


@pytest.mark.parametrize(("fine_tunes", "best"), [(False, 1), (True, 0)])
def test_trained_weights_beat_untrained_ones_but_not_better_starting_weights(fine_tunes, best):
    source = rlpipe.train(settings("ppo", UNSCALED), steps=8, out="source") if fine_tunes else None
    cfg, policy = build("ppo", {"policy.init_from": source})

    @middleware(writes=["eval_output"])
    def worse_and_worse(ctx):
        ctx.eval_output = Evaluation([-ctx.total_step], [1], 0, ctx.total_step, policy.weights())

    run(worse_and_worse, *recipes.collection(cfg, policy), CkptSaver(policy), steps=3)
    assert updates_of(Run.open("run").weights_path()) == best


def test_luck_solves_nothing():
    often = {"policy.eval.evaluator.eval_freq": 1, "env.stop_value": 0.7}
    result = rlpipe.train(settings("ppo", often), env=Coin, steps=80)
    assert result.summary["status"] == "finished" and result.summary["best_eval_return"] < 0.7


def test_a_solved_run_reports_the_mean_of_a_hundred_fresh_episodes(caplog):
    caplog.set_level("INFO")
    result = rlpipe.train(settings("ppo", {"policy.eval.evaluator.eval_freq": 1, "env.stop_value": 0.3}), env=Coin)
    assert result.summary["best_eval_return"] == pytest.approx(0.5, abs=0.15)  # 3 standard errors
    assert "over 100 episodes" in caplog.text


def test_after_the_envs_code_changes_best_is_scored_again_and_other_spaces_are_refused(monkeypatch):
    result = rlpipe.train(settings("ppo"), env=Stall, steps=16)
    monkeypatch.setattr(Stall, "price", 0.25)
    assert rlpipe.resume(result, steps=32).summary["best_eval_return"] == 0.25
    monkeypatch.setattr(Stall, "action_space", Box(-5, 5, (1,)))
    with pytest.raises(UsageError, match=r"acts in Box\(-1.0, 1.0.*now has .*Box\(-5.0, 5.0"):
        rlpipe.resume(result, steps=48)


@dataclass
class Level:
    number: int = 0


class Curriculum:
    """It has state of many kinds, and no state_dict."""

    def __init__(self, step=1):
        self.step, self.count, self.level, self.due = step, 0, Level(), Every(48)
        self.rng, self.layer = np.random.default_rng(0), torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        self.layer.weight.zero_()
        self.visits, self.dice, self.bonus = Counter(), random.Random(0), np.array([step])

    def __call__(self, ctx):
        self.count += self.step
        self.visits[self.dice.randrange(3)] += 1
        current_task().log("visits", self.visits[0] + self.dice.random())
        self.level.number += self.due(ctx.env_step)
        self.layer.weight += self.rng.random()
        current_task().log("state", 100 * self.count + 10 * self.level.number + self.layer.weight)


@pytest.mark.parametrize("as_middleware", [lambda each: each, lambda each: each.__call__], ids=["object", "method"])
def test_a_middlewares_attributes_survive_a_resume(as_middleware):
    cfg = config(PPO, {"metrics.every_steps": 16, "policy.eval.evaluator.eval_freq": 0, "checkpoint.train_freq": 0})
    rlpipe.train(cfg, steps=160, out="whole", middleware=[as_middleware(Curriculum())])
    rlpipe.train(cfg, steps=64, out="parts", middleware=[as_middleware(Curriculum())])
    rlpipe.resume("parts", steps=160, middleware=[as_middleware(Curriculum())])
    assert outcome("parts") == outcome("whole")


def test_a_middleware_resumes_with_its_new_arguments():
    result = rlpipe.train(settings("ppo"), steps=16, middleware=[Curriculum()])
    rlpipe.resume(result, steps=24, middleware=[faster := Curriculum(step=10)])
    assert (faster.count, faster.bonus.tolist()) == (2 + 10, [10])


def test_a_flag_is_not_restored_without_the_object_that_was_made_with_it(stack):
    class Writer:
        is_open = False

        def __call__(self, ctx):
            if not self.is_open:
                self.file, self.is_open = stack.enter_context(Path("notes").open("a")), True  # noqa: SIM115

    result = rlpipe.train(settings("ppo"), steps=8, middleware=[Writer()])
    with pytest.raises(UsageError, match=r"Writer\.file was made during the run"):
        rlpipe.resume(result, steps=16, middleware=[Writer()])


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_an_actor_with_bounded_outputs_refuses_unbounded_actions(algo, monkeypatch):
    monkeypatch.setattr(Stall, "action_space", Box(-np.inf, np.inf, (1,)))
    with pytest.raises(UsageError, match="give the Box finite bounds"):
        rlpipe.train({"policy": {"type": algo}}, env=Stall, steps=8, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("unit", [1.0, -1e-4])
def test_c51_finds_the_range_of_its_returns(unit):
    overrides = {"env.kwargs.unit": unit, "policy.learn.learning_rate": 0.03, "policy.learn.update_per_collect": 8}
    result = rlpipe.train(settings("c51", overrides), env=Pick, steps=240)
    found = rlpipe.load_policy(result, checkpoint="last").inspect([1])["q_values"]
    np.testing.assert_allclose(found / unit, [20, 20, 50, 20], rtol=0.1)


def test_c51_refuses_a_range_that_its_returns_are_far_outside():
    with pytest.raises(UsageError, match="range of returns, -10 to 10"):
        rlpipe.train(settings("c51", {"policy.model.v_min": -10, "policy.model.v_max": 10}), env=Pick, steps=80)


def test_the_callers_generators_are_left_as_they_were():
    def draws(between):
        set_pkg_seed(7)
        between()
        return random.random(), np.random.random(), torch.rand(()).item()

    def commands():
        result = rlpipe.train(settings("ppo"), steps=8)
        rlpipe.evaluate(rlpipe.resume(result, steps=16), episodes=1)
        rlpipe.check_env(Coin, seconds=0.01)

    assert draws(commands) == draws(lambda: None)


def interrupt(ctx):
    is_second = current_task().setup.cfg.policy.learn.learning_rate == 1e-3
    if is_second and ctx.env_step == 16 and not Path("interrupted").exists():
        Path("interrupted").touch()
        signal.raise_signal(signal.SIGINT)


def three_runs(names, rates=(1e-2, 1e-3, 1e-4)):
    """A script's loop, which a signal stops once, in the second run."""
    configs = [settings("ppo", {"policy.learn.learning_rate": rate}) for rate in rates]
    return [rlpipe.train(x, steps=32, out=out, middleware=[interrupt]) for x, out in zip(configs, names, strict=True)]


@pytest.mark.parametrize(("names", "second"), [("abc", "b"), ([None] * 3, "runs/run_2")])
def test_the_resume_variable_is_for_the_one_run_that_it_names(names, second, monkeypatch):
    with pytest.raises(SystemExit):
        three_runs(names)
    monkeypatch.setenv("RLPIPE_RESUME", second)
    runs = three_runs(names)
    assert runs[1].path == Path(second).resolve() and "RLPIPE_RESUME" not in os.environ
    assert [load_config(each.config_path).policy.learn.learning_rate for each in runs] == [1e-2, 1e-3, 1e-4]
    assert [each.summary["env_step"] for each in runs] == [32] * 3
    assert len(list(runs[0].path.parent.glob("*/origin.json"))) == 3


@pytest.mark.parametrize("variable", ["runs/run_2", "auto"])
def test_no_call_takes_over_another_run_of_its_script(variable, monkeypatch):
    with pytest.raises(SystemExit):
        three_runs([None] * 3)
    monkeypatch.setenv("RLPIPE_RESUME", variable)
    with pytest.raises(UsageError, match=r"another run of this script, with another policy\.learn\.learning_rate"):
        three_runs([None], rates=[1e-3])
    monkeypatch.setattr("rlpipe.run.resuming._passed", Counter())  # as in a new process
    with pytest.raises(UsageError, match="another run of this script, with other middleware"):
        rlpipe.train(settings("ppo", {"policy.learn.learning_rate": 1e-2}), steps=32)


def test_a_report_holds_no_secret_and_keeps_runs_with_other_secrets_apart():
    runs = [rlpipe.train(settings("ppo", {"mine.api_key": f"sk-12345{n}"}), steps=8) for n in range(2)]
    rlpipe.report([each.path for each in runs], out="report.html")
    page = Path("report.html").read_text()
    assert "sk-12345" not in page and "#2" in page
