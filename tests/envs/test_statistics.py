from functools import partial
from pathlib import Path

import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import rlpipe
from rlpipe import UsageError
from rlpipe.envs import SerialEnvManager, SubprocessEnvManager, VectorEnvManager
from rlpipe.framework.middleware import StepCollector, interaction_evaluator
from tests.envs.unruly import normalized
from tests.kit import build, run, settings
from tests.toys import Counter

REFUSAL = r"NormalizeObservation .* since policy\.model\.normalize_obs"


def legacy():
    gym = pytest.importorskip("gym")
    first = [0.0] if gym.__version__.startswith("0.25") else ([0.0], {})
    env = type("Old", (gym.Env,), {"reset": lambda self: first})()
    env.observation_space, env.action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    return gym.wrappers.NormalizeObservation(env)


def test_normalize_observation_in_the_config_is_refused_before_a_folder_is_made():
    with pytest.raises(UsageError, match=REFUSAL):
        rlpipe.train(settings("ppo", {"env.wrappers": ["NormalizeObservation"]}), steps=8, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "make",
    [
        partial(SerialEnvManager, [normalized]),
        partial(SerialEnvManager, [legacy]),
        partial(SubprocessEnvManager, [normalized]),
        partial(VectorEnvManager, lambda n: SyncVectorEnv([normalized]), 1),
        partial(VectorEnvManager, lambda n: wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter])), 1),
        pytest.param(
            partial(VectorEnvManager, lambda n: AsyncVectorEnv([normalized], context="spawn"), 1),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_is_refused_when_a_script_wraps_the_env(make):
    cfg, policy = build("ppo")
    envs = make()
    for middleware in StepCollector(cfg, policy.collect_mode, envs), interaction_evaluator(cfg, policy.eval_mode, envs):
        with pytest.raises(UsageError, match=REFUSAL):
            run(middleware)
    envs.close()


def test_frozen_statistics_are_accepted(caplog):
    cfg, policy = build("ppo")
    run(StepCollector(cfg, policy.collect_mode, SerialEnvManager([partial(normalized, updates=False)])))
    assert "Normalize" not in caplog.text


def test_normalize_reward_is_refused_in_evaluations_and_warned_of_in_training(caplog):
    with pytest.raises(UsageError, match=r"since policy\.reward_norm"):
        rlpipe.train(settings("ppo", {"env.wrappers": ["NormalizeReward"]}), steps=8)
    caplog.clear()
    cfg, policy = build("ppo", {"env.wrappers": ["NormalizeReward"]})
    run(StepCollector(cfg, policy.collect_mode, rlpipe.envs.make_manager(cfg.env)))
    assert caplog.text.count("since policy.reward_norm") == 1


def test_allow_running_statistics_leaves_only_a_warning(caplog):
    allowed = {"env.wrappers": ["NormalizeObservation"], "env.allow_running_statistics": True}
    trained = rlpipe.train(settings("dqn", allowed), steps=8)
    rlpipe.evaluate(trained, episodes=1)
    assert caplog.text.count("since policy.model.normalize_obs") == 2
