"""Isaac Lab's and ManiSkill's envs, through stand-ins that enforce their limits."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.cli import main
from rlpipe.config import compile_config
from rlpipe.data import ReplayBuffer
from rlpipe.data.batch import to_arrays
from rlpipe.envs import VectorEnvManager
from rlpipe.framework import current_task
from rlpipe.framework import middleware as mw
from rlpipe.policy import DQNPolicy, PPOPolicy
from rlpipe.recipes import collection, evaluation
from tests import kit
from tests.envs import simulators
from tests.envs.simulators import MADE, parse_env_cfg

ISAAC, MANI_SKILL = "tests.envs.simulators:Isaac-Age-v0", "tests.envs.simulators:AgeCube-v1"
SCORE = 8  # an even env pays 1 + 2 + 3, and an odd one 1 + 2 + 3 + 4


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    simulators.install(monkeypatch)


def settings(algo="ppo", **changes):
    """Four envs take two steps in each iteration, and an evaluation is due after every one."""
    own = {"env.collector_env_num": 4, "policy.eval.evaluator.eval_freq": 1, "policy.compile": False}
    return kit.settings(algo, own | changes)


def isaac(num_envs):
    cfg = parse_env_cfg("Isaac-Age-v0", num_envs=num_envs)
    cfg.compute_final_obs = True
    return gymnasium.make("Isaac-Age-v0", cfg=cfg)


def mani_skill(num_envs):
    return gymnasium.make("AgeCube-v1", num_envs=num_envs)


def isaac_of_six():
    return isaac(6)


def mani_skill_of_six():
    return mani_skill(6)


def state(obs):
    return obs if isinstance(obs, np.ndarray) else obs.policy


def train(config, env, steps=64, **options):
    """The run, and its rollouts end to end."""
    rollouts = []
    middleware = [lambda ctx: rollouts.append(to_arrays(ctx.trajectories))]
    run = rlpipe.train(config, env=env, steps=steps, middleware=middleware, **options)
    return run, type(rollouts[0]).concatenate(rollouts)


def scores(run, name):
    return [row[name] for row in run.metrics if name in row]


@pytest.mark.parametrize(
    ("env", "sizes", "storage"),
    [
        (ISAAC, [4], "auto"),
        (partial(isaac), [4], "host"),
        (isaac_of_six, [6], "device"),
        (MANI_SKILL, [4, 2], "auto"),
        (mani_skill, [4, 2], "host"),
        (mani_skill_of_six, [6], "auto"),
    ],
)
def test_a_run_makes_no_trial_env_and_its_data_and_scores_are_true(env, sizes, storage, caplog):
    run, rows = train(settings(**{"policy.storage": storage}), env, 96)
    assert [each.num_envs for each in MADE] == sizes
    obs, next_obs, ended = state(rows.obs), state(rows.next_obs), rows.terminated | rows.truncated
    assert (next_obs - obs == [1, 0]).all() and (rows.reward == next_obs[..., 0]).all()
    assert (ended == (next_obs[..., 0] == 3 + np.arange(sizes[0]) % 2)).all() and ended.any(0).all()
    goes_on = (rows.stream[1:] == rows.stream[:-1]) & ~ended[:-1]
    assert (obs[1:][goes_on] == next_obs[:-1][goes_on]).all() and not obs[1:][~goes_on][:, 0].any()
    assert len(scores(run, "eval_return")) >= 4 and set(scores(run, "eval_return")) == {SCORE}
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_an_evaluation_waits_until_training_has_seen_whole_episodes():
    run, rows = train(settings(**{"env.kwargs.task.length": 7}), ISAAC, 96)
    assert len(scores(run, "eval_return")) == 4  # after every 8 steps of each env, and not after every 2
    assert state(rows.obs)[:, 1, 0].tolist() == list(range(8)) * 3
    assert len(set(MADE[0].seeds)) == len(MADE[0].seeds)


def test_replay_links_no_step_across_an_evaluation():
    cfg = compile_config(settings("dqn", **{"env.env_id": ISAAC, "env.kwargs": {"discrete": True}}))
    policy, buffer = DQNPolicy(cfg.policy), ReplayBuffer(96)
    steps = [*evaluation(cfg, policy), *collection(cfg, policy), mw.data_pusher(cfg, buffer)]
    kit.run(*steps, lambda ctx: setattr(ctx, "train_iter", ctx.train_iter + 1), steps=12)
    rows = to_arrays(buffer.sample(96))
    assert len(MADE[0].seeds) > 6 and (rows.next_obs.policy - rows.obs.policy == [1, 0]).all()


def test_the_policy_sees_only_its_own_group_unless_told():
    policy = rlpipe.load_policy(rlpipe.train(settings(), env=ISAAC, steps=8))
    assert list(policy.env.observation_space) == ["policy"]
    assert policy.act({"policy": np.zeros(2), "critic": np.ones(3)}).shape == (1,)
    both = rlpipe.train(settings(**{"env.obs_keys": ["policy", "critic"]}), env=ISAAC, steps=8)
    assert set(rlpipe.load_policy(both).env.observation_space) == {"policy", "critic"}


def test_each_seed_gives_its_own_run_and_repeats():
    first, other, again = (state(train(settings(), ISAAC, 32, seed=seed)[1].obs) for seed in (0, 1, 0))
    assert (first == again).all() and (first != other).any()


def test_making_the_simulator_leaves_a_scripts_seed_alone():
    torch.manual_seed(7)
    before = torch.get_rng_state()
    compile_config(settings(**{"env.env_id": ISAAC}))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("env", "fresh"), [(ISAAC, False), (ISAAC, True), (isaac_of_six, True), (MANI_SKILL, True)])
def test_evaluate_resume_and_check_work_in_this_process_or_another(env, fresh, monkeypatch):
    kwargs = {"task": {"length": 3}, "seed": 5} if env == ISAAC else {}
    run = rlpipe.train(settings(**{"env.kwargs": kwargs, "env.manager.type": "vector"}), env=env, steps=24)
    restart = partial(simulators.install, monkeypatch) if fresh else lambda: None
    restart()
    assert rlpipe.evaluate(run, episodes=1).returns == [6]
    assert rlpipe.resume(run, steps=48).summary["env_step"] == 48
    restart()
    report = rlpipe.check_env(env, seconds=0.05, overrides={"env.kwargs": kwargs})
    assert not report.errors and "envs, over" in report.facts[2]
    assert report.warnings == [
        "A resume would start new episodes, and so not be exact: a native vector env cannot be replayed"
    ]


def test_the_command_makes_one_env_though_it_looks_up_an_ending(monkeypatch):
    words = f"train --algo ppo --env {ISAAC} --set policy.collect.n_sample=8 --set policy.learn.batch_size=8"
    monkeypatch.setattr("rlpipe.tools.train._run_here", lambda cfg, node: pytest.fail(f"{len(MADE)} made"))
    with pytest.raises(pytest.fail.Exception, match="1 made"):
        main(words.split())


def test_mani_skill_reports_success_and_is_closed():
    run = rlpipe.train(settings(), env=MANI_SKILL, steps=8)
    assert rlpipe.evaluate(run, episodes=2).info == {"is_success": 0.5}
    assert not any(each.is_open for each in MADE)


def test_mani_skill_on_the_cpu_has_one_env_in_each_simulator():
    rlpipe.train(settings(**{"env.collector_env_num": 1}), env=MANI_SKILL, steps=8)
    assert [each.num_envs for each in MADE] == [1, 1]


def test_wrappers_and_set_attr_reach_the_batched_env():
    def curriculum(ctx):
        current_task().envs.set_attr("gravity", 1.6)

    config = settings(**{"env.wrappers": [f"{__name__}:doubled"]})
    run = rlpipe.train(config, env=MANI_SKILL, steps=8, middleware=[curriculum])
    assert scores(run, "eval_return")[0] == 2 * SCORE and [each.gravity for each in MADE] == [1.6, 9.8]


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


def test_a_script_may_give_one_env_to_two_managers():
    env = isaac(4)
    cfg = compile_config(settings(**{"env.env_id": None}))
    cfg.policy.model.update(cfg.policy.model.implied_by(VectorEnvManager(lambda n: env, 4).description))
    policy = PPOPolicy(cfg.policy)
    contexts = kit.run(
        mw.interaction_evaluator(cfg, policy.eval_mode, VectorEnvManager(lambda n: env, 4)),
        mw.StepCollector(cfg, policy.collect_mode, VectorEnvManager(lambda n: env, 4)),
        mw.gae_estimator(cfg, policy.collect_mode),
        mw.multistep_trainer(cfg, policy.learn_mode),
        steps=3,
    )
    assert [ctx.trajectories.obs.policy[0, 1, 0] for ctx in contexts] == [0, 2, 0]
    assert contexts[2].eval_value == SCORE


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"collectors": 1}, "remove --collectors"),
        ({"async_mode": True}, {}, "remove --collectors and async_mode"),
        ({}, {"eval_env": "Isaac-Other-v0"}, "only one Isaac Lab env.* new process for Isaac-Other-v0"),
        ({"env.kwargs.task.size": 1}, {}, "env.kwargs.task.size is not in the task's config, which has length"),
        ({"env.kwargs.num_envs": 9}, {}, "set env.collector_env_num"),
        ({"env.manager.type": "base"}, {}, "only a vector form"),
    ],
)
def test_what_isaac_lab_cannot_do_is_refused(changes, options, message):
    with pytest.raises(UsageError, match=message):
        rlpipe.train(settings(**changes), env=ISAAC, steps=8, **options)


def test_another_size_of_isaac_lab_needs_another_process():
    compile_config(settings(**{"env.env_id": ISAAC}))
    with pytest.raises(UsageError, match=r"has made 4 envs of Isaac-Age-v0\. Start a new process for 16 envs"):
        compile_config(settings(**{"env.env_id": ISAAC, "env.collector_env_num": 16}))
