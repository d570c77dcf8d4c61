"""Each check finds its planted fault, in any units, and leaves a sound run alone."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import rlpipe
from rlpipe.cli import main
from rlpipe.run import Run
from rlpipe.run.weights import load_weights, save_weights
from rlpipe.tools import diagnose as module
from rlpipe.tools.diagnosis import CHECKS, Finding, Skip
from rlpipe.tools.diagnosis.evidence import Allowance
from rlpipe.tools.diagnosis.symptoms import trend
from tests.kit import settings
from tests.recorded import random_play


class Cart(gymnasium.Env):
    """A cart is pushed left or right for 20 steps, and pays its distance from 0. `fault` names what is wrong."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(2)

    def __init__(self, fault="", unit=1.0):
        self.fault, self.unit, self.replayable = fault, unit, fault != "robot"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, (self.position, self.speed, self.phase) = 0, self.np_random.uniform(-1, 1, 3)
        self.first, self.sent = self.observe(), [0, 0]
        return self.first, {}

    def observe(self):
        weather = np.sin(self.time + 9 * self.phase)  # which a history predicts, but no action affects
        return np.float32(self.unit) * np.float32([self.position, 0 if self.fault == "hidden" else self.speed, weather])

    def step(self, action):
        if self.fault == "late":
            action, *self.sent = *self.sent, action
        self.speed += 0.2 if action or self.fault == "deaf" else -0.2
        self.position += 0.2 * self.speed
        self.time += 1
        reward = 0.0 if self.fault == "unpaid" else -abs(self.position) / self.unit
        obs = self.first if self.fault == "stale" else self.observe()
        return obs, reward, False, self.time == 20 and self.fault != "endless", {}


class Arms(gymnasium.Env):
    """A bandit whose second arm pays."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


class Throttle(gymnasium.Env):
    """The second action pays 1 at each of four steps. With `has_traps` it sometimes costs 1, at steps not shown."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, has_traps):
        self.has_traps = has_traps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        pay = -1 if self.has_traps and self.np_random.random() < 0.2 else 1
        return np.float32([self.time / 4]), float(action * pay), self.time == 4, False, {}


@pytest.fixture(autouse=True)
def with_short_play(monkeypatch):
    monkeypatch.setattr(module, "_ALLOWANCE", Allowance(steps=200, random_steps=1000))


def trained(env="tests.tools.test_diagnose:Cart", algo="ppo", steps=512, changes=None, **kwargs):
    fast = {"policy.collect.n_sample": 128, "env.max_evaluator_steps": 40, "metrics.every_steps": 128}
    fast |= {"policy.learn.batch_size": 64, "env.kwargs": kwargs}
    return rlpipe.train(settings(algo, fast | (changes or {})), env=env, steps=steps)


def codes(run, **options):
    return [finding.code for finding in rlpipe.diagnose(run, **options).findings]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("fault", "code", "unit"),
    [
        ("endless", "endless_episodes", 1.0),
        ("deaf", "actions_do_nothing", 1e-6),
        ("stale", "uninformative_observations", 1e6),
        ("unpaid", "no_reward", 1.0),
        ("hidden", "hidden_state", 1e-6),
        ("hidden", "hidden_state", 1e6),
    ],
)
def test_a_fault_of_the_env_comes_first(fault, code, unit):
    assert codes(trained(fault=fault, unit=unit))[0] == code


@pytest.mark.parametrize(
    ("key", "value", "code", "remedy"),
    [
        ("policy.collect.discount_factor", 0.3, "short_horizon", "--set policy.collect.discount_factor=0.99"),
        ("policy.learn.learning_rate", 3.0, "updates_too_large", "--set policy.learn.learning_rate=0.0003"),
        ("policy.learn.learning_rate", 1e-9, "no_progress", "--set policy.learn.learning_rate=0.0003"),
    ],
)
def test_a_bad_setting_comes_first_with_its_remedy(key, value, code, remedy):
    first = rlpipe.diagnose(trained(changes={key: value})).findings[0]
    assert first.code == code and remedy in first.remedy


def swinging():
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda obs: obs[::2], spaces.Box(-np.inf, np.inf, (2,))
    )


@pytest.mark.parametrize(("frames", "is_hidden"), [(1, True), (4, False)])
def test_stacking_is_the_remedy_for_hidden_velocities_and_clears_the_finding(frames, is_hidden):
    run = trained("tests.tools.test_diagnose:swinging", changes={"env.frame_stack": frames})
    remedies = {finding.code: finding.remedy for finding in rlpipe.diagnose(run).findings}
    assert ("hidden_state" in remedies) == is_hidden
    assert ("--set policy.model.rnn=gru" in remedies.get("hidden_state", "")) == is_hidden


def test_stacking_is_not_the_remedy_for_actions_that_take_effect_late():
    first = rlpipe.diagnose(trained(fault="late")).findings[0]
    assert first.code == "hidden_state" and "add the last few actions" in first.remedy


def test_a_run_that_learns_has_no_finding_despite_a_series_that_actions_do_not_affect():
    changes = {"policy.learn.learning_rate": 5e-3, "policy.learn.epoch_per_collect": 4, "policy.collect.n_sample": 256}
    assert codes(trained(steps=4096, changes=changes)) == []


def test_a_constant_reward_is_a_signal_if_episodes_vary_in_length():
    assert "no_reward" not in codes(trained("CartPole-v1", changes={"metrics.every_steps": 1000}))


def learned_arms():
    changes = {"policy.learn.learning_rate": 5e-3, "policy.collect.discount_factor": 0}
    return trained("tests.tools.test_diagnose:Arms", changes=changes)


def test_a_bandit_may_have_a_constant_observation_a_constant_action_and_no_discount():
    assert codes(learned_arms()) == []


@pytest.mark.parametrize(("has_traps", "expected"), [(False, []), (True, ["no_progress"])])
def test_a_learned_constant_action_is_no_finding_if_no_other_action_does_better(has_traps, expected):
    changes = {"policy.learn.learning_rate": 5e-3, "metrics.every_steps": 512}
    assert codes(trained("tests.tools.test_diagnose:Throttle", changes=changes, has_traps=has_traps)) == expected


@pytest.mark.parametrize(("rate", "expected"), [(1e-3, []), (0.05, ["diverged"])])
def test_early_values_far_out_of_bounds_count_in_a_run_that_does_well_only_at_a_high_rate(rate, expected):
    changes = {"policy.learn.learning_rate": rate, "policy.discount_factor": 0}
    run = trained("tests.tools.test_diagnose:Arms", "dqn", steps=1024, changes=changes)
    run.metrics_path.write_text(
        json.dumps({"env_step": 0, "train_iter": 0, "q_value": 1e6}) + "\n" + run.metrics_path.read_text()
    )
    assert codes(run) == expected


def test_final_weights_that_have_lost_what_the_best_had_are_collapsed():
    run = learned_arms()
    weights, header = load_weights(path := run.weights_path("last"))
    output_layer = [name for name, tensor in weights.items() if tensor.shape[:1] == (2,)]
    save_weights(path, weights | {name: weights[name].flip(0) for name in output_layer}, header)
    assert "collapsed" in codes(run)

    run.write_summary(run.summary | {"status": "solved"})  # it stopped at its best weights, which are its default
    assert "collapsed" not in codes(run)


def test_logged_values_beyond_the_rewards_are_found_in_a_run_that_noted_no_rewards():
    run = trained(algo="dqn")
    assert "diverged" not in codes(run)
    run.write_summary({key: value for key, value in run.summary.items() if key != "health"})
    with run.metrics_path.open("a") as file:
        file.write(json.dumps({"env_step": 512, "train_iter": 4, "q_value": 1e6}) + "\n")
    assert codes(run)[0] == "diverged"


def test_trend_is_the_t_statistic_of_the_slope():
    # The slope is 0.8 and the residuals' squares sum to 1.8, so its standard error is sqrt(1.8 / 2 / 5).
    assert trend(1e-9 * np.array([1.0, 3, 2, 4])) == pytest.approx(0.8 / np.sqrt(0.18))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env", "algo", "reason"),
    [("tests.toys:Board-v0", "dqn", "over 256 numbers"), ("tests.teams:Motley", "mappo", "several agents")],
)
def test_a_check_that_cannot_apply_is_skipped_with_the_reason(env, algo, reason):
    config = {"policy": {"type": algo, "collect": {"n_sample": 16}}, "env": {"collector_env_num": 2}}
    if algo == "dqn":
        config["env"]["kwargs"] = {"shape": (3, 10, 10)}
    result = rlpipe.diagnose(rlpipe.train(config, env=env, steps=32))
    assert list(result.skipped.keys() - {"diverged", "short_horizon"}) == ["hidden_state"]
    assert reason in result.skipped["hidden_state"] and "Skipped hidden_state" in str(result)


def test_an_offline_run_without_an_env_is_judged_by_its_metrics():
    run = rlpipe.train({"policy": {"type": "cql"}}, dataset=random_play("CartPole-v1", 300), updates=5)
    result = rlpipe.diagnose(run)
    assert result.findings == [] and "names no env" in result.skipped["no_progress"]
    assert "no_progress" not in rlpipe.diagnose(run, env="CartPole-v1").skipped


def test_nothing_is_played_in_an_env_whose_steps_have_side_effects(monkeypatch):
    run = trained(fault="robot")
    monkeypatch.setattr(Cart, "step", lambda *_: pytest.fail("it was stepped"))
    assert "replayable = False" in rlpipe.diagnose(run).skipped["no_progress"]


def test_a_run_that_failed_in_its_env_says_so(monkeypatch):
    monkeypatch.setattr(Cart, "step", lambda *_: 1 / 0)
    with pytest.raises(rlpipe.RunError):
        rlpipe.train(settings("ppo"), env=Cart, steps=64, out="run")
    first = rlpipe.diagnose("run").findings[0]
    assert first.code == "failed" and "ZeroDivisionError" in first.evidence


def test_an_env_that_cannot_be_imported_is_passed_again():
    env = partial(Cart, "deaf")
    run = trained(env)
    with pytest.raises(rlpipe.UsageError, match="pass it again as env="):
        rlpipe.diagnose(run)
    assert codes(run, env=env)[0] == "actions_do_nothing"


def test_a_run_that_names_code_needs_trust():
    run = trained(fault="deaf")
    Path("elsewhere.py").write_text("from tests.tools.test_diagnose import Cart\ndef make(fault): return Cart(fault)")
    run.config_path.write_text(run.config_path.read_text().replace("tests.tools.test_diagnose:Cart", "elsewhere:make"))
    with pytest.raises(rlpipe.UsageError, match="--trust"):
        rlpipe.diagnose(run)
    assert codes(run, trust=True)[0] == "actions_do_nothing"


def test_own_checks_join_the_list_and_the_command_prints_json(capsys):
    def short(evidence):
        return Finding("short", f"It took {evidence.count('env_step')} steps.", "Go on.")

    def picky(evidence):
        raise Skip("it is Tuesday")

    run, bundled = trained(), list(CHECKS)
    CHECKS[:] = [short, picky]
    try:
        assert main(["diagnose", str(run.path), "--json"]) == 0
    finally:
        CHECKS[:] = bundled
    out, err = capsys.readouterr()
    assert json.loads(out) == {"findings": [{"code": "short", "evidence": "It took 512 steps.", "remedy": "Go on."}]}
    assert "Skipped picky: it is Tuesday." in err


@pytest.mark.slow
def test_try_trains_the_remedy_beside_the_unchanged_settings(capsys, monkeypatch):
    monkeypatch.setattr(module, "_TRIAL_SEEDS", 1)
    run = trained(changes={"policy.collect.discount_factor": 0.3})
    assert main(["diagnose", str(run.path), "--try"]) == 0
    table = capsys.readouterr().out.partition("Final eval_return")[2]
    assert "discount_factor 0.3 " in table and "discount_factor 0.99 " in table
    tried = {path.parts[-3]: Run(path.parent) for path in run.path.glob("remedies/**/summary.json")}
    assert [tried[name].summary["env_step"] for name in ("unchanged", "short_horizon")] == [512, 512]
