"""The checks during training speak once, change nothing, and stop a critic that has diverged."""

import logging
import re

import pytest
import torch

import rlpipe
from rlpipe import recipes
from rlpipe.data import Batch
from rlpipe.framework.middleware import health, health_checker
from rlpipe.policy.proximal import explained_variance
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from tests.framework.resuming import log, start, statuses
from tests.kit import same_weights, settings
from tests.tools.test_diagnose import Arms, Cart

WIDE = {"policy.collect.n_sample": 256}


def unchecked(cfg, policy):
    return [each for each in recipes.off_policy(cfg, policy) if not isinstance(each, health_checker)]


@pytest.mark.parametrize(("fault", "code"), [("stale", "uninformative_observations"), ("unpaid", "no_reward")])
def test_a_fault_is_reported_once_across_a_resume(fault, code, caplog, monkeypatch):
    monkeypatch.setattr(health, "_STEPS_WITHOUT_REWARD", 1000)
    run = rlpipe.train(settings("dqn", WIDE | {"env.kwargs.fault": fault}), env=Cart, steps=1024)
    rlpipe.resume(run, steps=2048)
    assert [message.partition(":")[0] for message in caplog.messages if "Remedy" in message] == [code]


@pytest.mark.parametrize("env", [Cart, Arms, "CartPole-v1"])
def test_a_sound_env_gets_no_warning_and_the_same_weights_as_without_checks(env, caplog, monkeypatch):
    monkeypatch.setattr(health, "_STEPS_WITHOUT_REWARD", 1000)
    caplog.set_level(logging.WARNING)
    runs = [rlpipe.train(settings("dqn", WIDE | {"recipe": x}), env=env, steps=1024) for x in (None, unchecked)]
    assert caplog.messages == []
    assert same_weights(*(load_weights(run.weights_path("last"))[0] for run in runs))


@pytest.mark.slow
def test_a_critic_that_diverges_stops_the_run_and_the_last_good_weights_are_kept(monkeypatch):
    monkeypatch.setattr(health, "_PERIOD", 90)
    seen = {}

    def inflate(ctx):
        policy = rlpipe.framework.current_task().setup.policies[0]
        seen[ctx.train_iter] = policy.weights()
        if ctx.train_iter >= 20:
            *_, bias = policy.model.parameters()
            bias.data += 1e4

    with pytest.raises(rlpipe.RunError, match=r"has diverged.*holds the weights of env step 160"):
        rlpipe.train(
            settings("dqn", {"checkpoint.train_freq": 5}), env=Cart, steps=4000, middleware=[inflate], out="run"
        )
    run = Run.open("run")
    assert (run.summary["status"], run.summary["env_step"]) == ("failed", 400)
    assert same_weights(load_weights(run.weights_path("last"))[0], seen[20])
    assert rlpipe.diagnose(run).findings[0].code == "diverged"


def inflating(cfg, policy):
    def inflate(ctx):
        if ctx.env_step >= 1500:
            *_, bias = policy.model.parameters()
            bias.data += 1e4

    return [*recipes.off_policy(cfg, policy), inflate]


@pytest.mark.slow
def test_two_ranks_stop_together_and_name_the_same_good_weights(stack):
    changes = {"recipe": "tests.framework.test_health:inflating", "env.env_id": "CartPole-v1", "max_env_step": 20_000}
    assert statuses(start(stack, settings("dqn", WIDE | changes), "run", ranks=2)) == [1, 1]
    kept = load_weights(Run.open("run").weights_path("last"))[1]["env_step"]
    assert kept > 0 and re.findall(r"holds the weights of env step ([\d,]+),", log("run")) == [f"{kept:,}"] * 2


def test_explained_variance_is_that_of_the_valid_rows():
    targets, errors = torch.tensor([[0.0, 4, 99]]), torch.tensor([[1.0, 3, 0]])  # variances of 4 and 1
    rollout = Batch(value_target=targets, advantage=errors, valid=torch.tensor([[True, True, False]]))
    assert explained_variance(rollout) == 0.75


@pytest.mark.parametrize(("algo", "env"), [("ppo", "CartPole-v1"), ("mappo", "tests.teams:Roster")])
def test_ppo_logs_explained_variance(algo, env):
    run = rlpipe.train({"policy": {"type": algo, "collect": {"n_sample": 32}}}, env=env, steps=32)
    assert any(row.get("explained_variance") is not None for row in run.metrics)
