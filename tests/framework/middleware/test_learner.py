"""From trajectories to updates: GAE, the pusher, the fetcher and the trainers."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch

from rlpipe import RunError, UsageError
from rlpipe.data import DequeBuffer, ReplayBuffer
from rlpipe.data.buffer.middleware import sample_range_view, use_time_check
from rlpipe.envs import BaseEnvManagerV2, DingEnvWrapper, EnvAdapter, SerialEnvManager
from rlpipe.framework import middleware as mw
from rlpipe.model import Categorical
from rlpipe.policy import PPOPolicy
from rlpipe.run import Run
from rlpipe.run.weights import load_weights
from tests.kit import build, counters, run, same_weights
from tests.toys import Counter


def collect(cfg, policy, envs=None):
    collector = mw.StepCollector(cfg, policy.collect_mode, envs or counters(3, 3))
    return [mw.eps_greedy_handler(cfg), collector] if cfg.policy.type == "dqn" else [collector]


def dqn_pipeline(overrides=None, buffer=None, envs=None):
    cfg, policy = build("dqn", overrides)
    buffer = ReplayBuffer(100) if buffer is None else buffer
    return [*collect(cfg, policy, envs), mw.data_pusher(cfg, buffer), mw.OffPolicyLearner(cfg, policy, buffer)]


def test_aliases_are_the_same_classes():
    assert (DingEnvWrapper, BaseEnvManagerV2, DequeBuffer) == (EnvAdapter, SerialEnvManager, ReplayBuffer)


def test_each_bundled_middleware_has_its_role():
    roles = {
        "collector": "StepCollector EpisodeCollector eps_greedy_handler",
        "evaluator": "interaction_evaluator",
        "learner": "gae_estimator data_pusher offpolicy_data_fetcher OffPolicyLearner reward_trainer multistep_trainer "
        "CkptSaver online_logger termination_checker",
    }
    for role, names in roles.items():
        assert {getattr(mw, name).role for name in names.split()} == {role}


class ValueIsObservation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Linear(1, 2)

    def forward(self, obs):
        return Categorical(self.logits(obs)), obs[:, 0]


@pytest.mark.parametrize(("terminates", "expected"), [(False, [2.125, 1.25, 0.5]), (True, [1.75, 0.5, -1])])
@pytest.mark.parametrize("buffered", [False, True])
def test_gae_bootstraps_at_a_time_limit_only(terminates, expected, buffered):
    cfg, _ = build("ppo", {"policy.collect": {"n_sample": 6, "discount_factor": 0.5, "gae_lambda": 1}})
    policy, buffer = PPOPolicy(cfg.policy, ValueIsObservation()), ReplayBuffer(10) if buffered else None
    envs = SerialEnvManager([lambda: Counter(3, terminates)])
    (ctx,) = run(*collect(cfg, policy, envs), mw.gae_estimator(cfg, policy.collect_mode, buffer))
    assert (ctx.train_data is None) == buffered
    rows = buffer.take(np.arange(6)) if buffered else ctx.train_data[:, 0]
    assert rows.advantage.tolist() == expected * 2
    assert (rows.value_target - rows.advantage).tolist() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda cfg, policy: mw.multistep_trainer(policy.learn_mode),
        lambda cfg, policy: mw.multistep_trainer(policy.learn_mode, log_freq=4),
        lambda cfg, policy: mw.multistep_trainer(cfg, policy.learn_mode),
        lambda cfg, policy: mw.multistep_trainer(cfg=cfg, policy=policy.learn_mode),
        lambda cfg, policy: mw.trainer(cfg, policy.learn_mode),
    ],
)
def test_train_iter_counts_gradient_updates_in_every_signature(make):
    cfg, policy = build("ppo", {"policy.learn": {"batch_size": 4, "epoch_per_collect": 3}})
    contexts = run(*collect(cfg, policy), mw.gae_estimator(cfg, policy.collect_mode), make(cfg, policy), steps=2)
    assert [ctx.train_iter for ctx in contexts] == [6, 12]
    assert type(contexts[0].train_output["loss"]) is float


def test_a_linear_schedule_follows_the_budget_and_needs_one():
    cfg, policy = build("ppo", {"policy.learn.lr_schedule": "linear"})
    pipeline = [*collect(cfg, policy), mw.gae_estimator(cfg, policy), mw.multistep_trainer(policy)]
    with pytest.raises(UsageError, match="needs a step budget"):
        run(*pipeline)
    left = []
    run(*pipeline, mw.termination_checker(max_env_step=32), lambda ctx: left.append(policy.remaining), steps=None)
    assert left == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("late", [{"policy.learn.batch_size": 20}, {"policy.random_collect_size": 24}])
def test_updates_wait_for_enough_rows_with_no_catching_up(late):
    contexts = run(*dqn_pipeline({"policy.learn.update_per_collect": 2, **late}), steps=4)
    assert [ctx.train_iter for ctx in contexts] == [0, 0, 2, 4]


def test_a_fetcher_and_a_trainer_learn_what_the_learner_does():
    whole = dqn_pipeline()
    run(*whole, steps=3)
    cfg, policy = build()
    buffer = ReplayBuffer(100)
    parts = mw.data_pusher(cfg, buffer), mw.offpolicy_data_fetcher(cfg, buffer), mw.trainer(cfg, policy.learn_mode)
    assert run(*collect(cfg, policy), *parts, steps=3)[-1].train_iter == 3
    assert same_weights(policy.weights(), whole[-1].policy.weights())


def test_a_dict_of_views_is_used_up_only_when_all_have_enough():
    cfg, policy = build("ppg", {"policy.learn.update_per_collect": 5})
    buffer = ReplayBuffer(100)
    views = {"value": buffer.view(), "policy": buffer.view()}
    views["value"].use(use_time_check(views["value"], 3))
    views["policy"].use(use_time_check(views["policy"], 2))
    (ctx,) = run(*collect(cfg, policy), mw.gae_estimator(cfg, policy, buffer), mw.OffPolicyLearner(cfg, policy, views))
    assert (ctx.train_iter, views["policy"].count(), views["value"].count()) == (2, 0, 8)


def test_a_buffer_or_a_view_smaller_than_the_batch_is_an_error_at_the_start():
    narrow = ReplayBuffer(100)
    narrow.use(sample_range_view(narrow, start=-7))
    for buffer in (ReplayBuffer(7), narrow):
        with pytest.raises(UsageError, match=r"at most 7 rows, but policy\.learn\.batch_size is 8"):
            dqn_pipeline(buffer=buffer)


def test_a_buffer_filled_beforehand_needs_no_pusher():
    *fill, learner = dqn_pipeline()
    run(*fill)
    assert run(learner, steps=2)[-1].train_iter == 2


@pytest.mark.parametrize(
    ("order", "advice"),
    [
        ([0, 1, 3], "OffPolicyLearner reads .*add data_pusher"),
        ([0, 1, 3, 2], "move data_pusher before it"),
        ([0, 2, 1, 3], "move StepCollector before it"),
        ([1, 0, 2, 3], "move eps_greedy_handler before it"),
        ([2, 3], "add StepCollector or EpisodeCollector"),
    ],
)
def test_a_misordered_pipeline_is_refused_before_a_folder_is_made(order, advice):
    pipeline = dqn_pipeline()
    with pytest.raises(UsageError, match=advice):
        run(*[pipeline[index] for index in order])
    assert list(Path().iterdir()) == []


def test_parts_that_do_not_suit_the_algorithm_are_refused():
    (cfg, dqn), (_, ppo), (_, ppg), buffer = build(), build("ppo"), build("ppg"), ReplayBuffer(100)
    with pytest.raises(UsageError, match="use data_pusher"):
        mw.gae_estimator(cfg, dqn.collect_mode)
    with pytest.raises(UsageError, match="ppo does not learn from replay"):
        mw.OffPolicyLearner(cfg, ppo, buffer)
    with pytest.raises(UsageError, match="views named policy and value"):
        mw.OffPolicyLearner(cfg, ppg, buffer)
    with pytest.raises(UsageError, match="add gae_estimator"):
        run(*collect(build("ppo")[0], ppo), mw.multistep_trainer(ppo))


def assert_failed_with_weights_of(train_iter, good):
    folder = Run.open("run")
    weights, header = load_weights(folder.weights_path("last"))
    assert (folder.summary["status"], header["train_iter"]) == ("failed", train_iter)
    assert same_weights(weights, good[-1])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("what", ["a reward", "an observation"])
def test_a_nan_from_an_env_stops_the_run_names_the_env_and_leaves_the_last_good_weights(what, value):
    class Breaks(Counter):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            if self.count < 10:
                return obs, reward, *rest
            return (obs, value, *rest) if what == "a reward" else (obs * value, reward, *rest)

    pipeline, good = dqn_pipeline(envs=SerialEnvManager([Counter, lambda: Breaks(100)])), []
    policy = pipeline[-1].policy
    with pytest.raises(RunError, match=f"Env 1 .*returned {what} that is NaN or infinite"):
        run(mw.CkptSaver(policy, train_freq=1), *pipeline, lambda ctx: good.append(policy.weights()), steps=5)
    assert_failed_with_weights_of(2, good)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("reward", "cause"), [(np.nan, r"ctx\.trajectories\.reward"), (1e30, "Its data was finite")])
def test_a_nan_loss_stops_the_run_says_where_and_leaves_the_last_good_weights(reward, cause):
    def spoil(ctx):
        if ctx.total_step == 2:
            ctx.trajectories.reward[:] = reward

    (*collecting, pusher, learner), good = dqn_pipeline(buffer=ReplayBuffer(8)), []
    saver, remember = mw.CkptSaver(learner.policy, train_freq=1), lambda ctx: good.append(learner.policy.weights())
    with pytest.raises(RunError, match=f"dqn's loss.* in updates 3 to 3, at env step 24. {cause}"):
        run(saver, *collecting, spoil, pusher, learner, remember, steps=5)
    assert_failed_with_weights_of(2, good)


@pytest.mark.parametrize(("limit", "iterations"), [({"max_env_step": 17}, 3), ({"max_train_iter": 2}, 2), ({}, 5)])
def test_the_termination_checker_ends_the_run_at_either_limit(limit, iterations):
    assert len(run(*dqn_pipeline(), mw.termination_checker(**limit), steps=5)) == iterations


def test_the_termination_checker_refuses_a_limit_below_one():
    with pytest.raises(UsageError, match="max_env_step must be a number of at least 1"):
        mw.termination_checker(max_env_step=0)


def test_the_online_logger_changes_only_what_is_shown(caplog):
    caplog.set_level(logging.INFO, "rlpipe.framework.middleware.logger")
    run(*dqn_pipeline(), steps=4)
    run(mw.online_logger(train_show_freq=2), *dqn_pipeline(), steps=4)
    assert [line.partition("  loss")[0] for line in caplog.messages] == ["step 16  update 2", "step 32  update 4"]
    without, with_logger = ([row | {"wall_seconds": 0} for row in Run.open(name).metrics] for name in ("run", "run_2"))
    assert without == with_logger
