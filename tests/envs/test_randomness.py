"""Envs with other random generators than Gymnasium's, with limits on seeds, or with state across episodes."""

import logging
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

import rlpipe
from rlpipe.envs import SubprocessEnvManager, VectorEnvManager
from tests.envs.helpers import trajectory
from tests.envs.unruly import Global, SometimesGlobal
from tests.framework.resuming import PPO, config, crashed, outcome
from tests.kit import settings
from tests.toys import Counter


class Legacy(Counter):
    """Its `np_random` is a `RandomState`, as dm_control's is."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()

    def observe(self):
        return np.float32([10 + self.np_random.randn()])


gymnasium.register("LegacyRandom-v0", Legacy, disable_env_checker=True)


def assert_resumes_exactly(cfg, env_step, caplog):
    rlpipe.train(cfg, out="whole")
    rlpipe.resume(crashed(cfg, env_step))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert outcome("broken") == outcome("whole")


def test_a_legacy_random_state_trains_and_resumes(caplog):
    assert_resumes_exactly(config(PPO, {"env.env_id": "LegacyRandom-v0", "max_env_step": 96}), 48, caplog)


@pytest.mark.slow
def test_bipedal_walker_resumes_exactly_after_several_episodes(caplog):
    env = {"env.env_id": "BipedalWalker-v3", "env.kwargs.max_episode_steps": 60}
    assert_resumes_exactly(config(PPO, env, {"max_env_step": 800}), 592, caplog)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (lambda: SubprocessEnvManager([Global] * 2, {"workers": 2}), [0, 1, 2]),
        (lambda: VectorEnvManager(lambda n: AsyncVectorEnv([Global] * n, context="spawn"), 2), [1, 2]),
    ],
)
def test_global_generators_in_workers_repeat_for_a_seed_and_differ_between_workers(make, columns):
    first, again, other = (trajectory(make(), 4, seed)[1][-1].obs[:, columns] for seed in (1, 1, 2))
    assert first.tolist() == again.tolist()
    assert len(np.unique([first, other])) == 4 * len(columns)


def test_a_replay_that_matches_goes_on_with_the_workers_global_generators():
    with closing(SubprocessEnvManager([SometimesGlobal])) as envs:
        envs.reset([5])
        obs, state = envs.step(np.zeros(1, int)).obs, envs.state_dict()
        expected = envs.step(np.zeros(1, int)).obs
        assert envs.replay(state, obs) is None
        assert envs.step(np.zeros(1, int)).obs == expected


def test_evaluating_an_env_that_draws_from_global_generators_repeats():
    run = rlpipe.train(settings("dqn", {"env.env_id": "Global-v0"}), steps=8).path
    assert rlpipe.evaluate(run) == rlpipe.evaluate(run) != rlpipe.evaluate(run, seed=1)


@pytest.mark.parametrize("manager", ["base", "vector", pytest.param("subprocess", marks=pytest.mark.slow)])
def test_seeds_fit_a_signed_32_bit_integer(manager):
    overrides = {"env.env_id": "tests.envs.unruly:Signed-v0", "env.collector_env_num": 8, "env.manager.type": manager}
    if manager == "subprocess":  # a restart draws new seeds
        overrides |= {"env.kwargs.fails": True, "env.manager.max_restarts": 1, "env.manager.workers": 1}
        overrides |= {"policy.eval.evaluator.eval_freq": 0}
    run = rlpipe.train(settings("dqn", overrides), steps=16)
    assert rlpipe.evaluate(run.path).mean_return == 3
