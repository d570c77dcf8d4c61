from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

import rlpipe
from rlpipe import RunError, UsageError
from rlpipe.envs import SerialEnvManager, VectorEnvManager
from rlpipe.envs.factory import make_manager
from tests.envs.faulty import Faulty
from tests.envs.helpers import assert_same_trajectory, trajectory
from tests.toys import Counter

COUNTERS = [partial(Counter, 3), partial(Counter, 2, terminates=True), partial(Counter, 1)]


class Native(VectorEnv):
    """Counters of 3 steps in next-step mode. It knows no partial reset, and reuses its array."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed=None, options=None):
        self.counts = np.zeros((self.num_envs, 1), np.float32)
        return self.counts, {}

    def step(self, actions):
        self.counts[:] = (self.counts + 1) % 4
        return self.counts, self.counts[:, 0] > 0, np.zeros(self.num_envs, bool), self.counts[:, 0] == 3, {}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "vector",
    [
        partial(SyncVectorEnv, copy=False),
        pytest.param(partial(AsyncVectorEnv, context="spawn"), marks=pytest.mark.slow),
    ],
)
def test_every_autoreset_mode_gives_whole_episodes_and_joins_none(vector, mode):
    ours = trajectory(VectorEnvManager(lambda n: vector(COUNTERS, autoreset_mode=mode), 3), 6)
    assert [step.next_obs[0, 0] for step in ours[1]] == [1, 2, 3, 1, 2, 3]
    assert [step.obs[0, 0] for step in ours[1]] == [1, 2, 0, 1, 2, 0]
    assert [step.episodes[0] for step in ours[1] if 0 in step.episodes] == [(3, 3, {})] * 2
    assert_same_trajectory(ours, trajectory(SerialEnvManager(COUNTERS), 6))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_env_gets_its_own_seed_and_actions(mode):
    make = partial(gymnasium.make_vec, "CartPole-v1", vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    serial = SerialEnvManager([lambda: gymnasium.make("CartPole-v1")] * 3)
    assert_same_trajectory(trajectory(VectorEnvManager(make, 3), 80), trajectory(serial, 80))


@pytest.mark.parametrize(
    "env_fn", [Native, lambda n: gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Counter] * n))]
)
def test_a_next_step_env_with_no_known_partial_reset_has_invalid_rows(env_fn, caplog):
    assert_every_fourth_step_only_resets(VectorEnvManager(env_fn, 2))
    assert not caplog.messages


@pytest.mark.slow
def test_async_workers_without_shared_memory_have_invalid_rows():
    envs = VectorEnvManager(lambda n: AsyncVectorEnv([Counter] * n, shared_memory=False, context="spawn"), 2)
    assert_every_fourth_step_only_resets(envs)


def assert_every_fourth_step_only_resets(envs):
    first, steps = trajectory(envs, 8)
    assert [step.valid.tolist() for step in steps] == [[flag] * 2 for flag in (True, True, True, False)] * 2
    for step in steps[3::4]:
        assert step.truncated.all() and not (step.terminated.any() or step.reward.any() or step.episodes)
    # Without those steps, and with the first observations that they bring, it is what single envs give.
    real = [step._replace(valid=None) for step in steps]
    real = [*real[:2], real[2]._replace(obs=real[3].obs), *real[4:6], real[6]._replace(obs=real[7].obs)]
    assert_same_trajectory((first, real), trajectory(SerialEnvManager([Counter] * 2), 6))


def test_every_step_of_native_cartpole_follows_from_the_one_before(caplog):
    cfg = {"env_id": "CartPole-v1", "kwargs": {"max_episode_steps": 20}, "manager": {"type": "vector"}}
    obs, steps = trajectory(make_manager(cfg, 4), 100)
    ages = np.zeros(4, int)
    for step in steps:
        ages += 1
        ended = step.terminated | step.truncated
        np.testing.assert_allclose(step.next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6)
        assert (step.reward == 1).all() and (step.truncated == (ages == 20)).all()
        assert (abs(step.obs[ended]) <= 0.05).all() and (step.obs[~ended] == step.next_obs[~ended]).all()
        assert step.episodes == {index: (ages[index], ages[index], {}) for index in np.flatnonzero(ended)}
        obs, ages[ended] = step.obs, 0
    assert any(step.terminated.any() for step in steps) and any(step.truncated.any() for step in steps)
    assert not caplog.records


def breakout(mode, **options):
    return VectorEnvManager(partial(ale_py.AtariVectorEnv, "breakout", autoreset_mode=mode, **options), 2)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("options", [{"life_loss_info": True}, {"max_num_frames_per_episode": 300}])
def test_ataris_vector_env_gives_the_same_games_in_both_of_its_modes(options):
    same_step, next_step = (trajectory(breakout(mode, **options), 300) for mode in ("SameStep", "NextStep"))
    assert_same_trajectory(same_step, next_step)
    end = next(t for t, step in enumerate(same_step[1]) if 0 in step.episodes)
    assert sum(step.terminated[0] for step in same_step[1][: end + 1]) == (5 if "life_loss_info" in options else 0)
    last = same_step[1][end]
    assert last.next_obs[0, 0].any() and not last.obs[0, 0].any()  # a new game's stack starts with black frames


def test_what_cannot_be_driven_is_explained():
    for envs, message in [
        (breakout("NextStep", episodic_life=True), "use life_loss_info=True"),
        (breakout("NextStep", batch_size=1), "leave its batch_size out"),
        (VectorEnvManager(Counter, 2), "must return a gymnasium.vector.VectorEnv"),
        (VectorEnvManager(lambda n: Native(1), 2), "of 2 envs"),
    ]:
        with pytest.raises(UsageError, match=message):
            trajectory(envs, 100)
    with pytest.raises(UsageError, match="function from a count"):
        VectorEnvManager(Native(2), 2)
    with pytest.raises(RunError, match="the simulation diverged"):
        trajectory(VectorEnvManager(lambda n: SyncVectorEnv([partial(Faulty, "raise")] * n), 2), 7)


def test_a_config_trains_on_a_vector_env():
    run = rlpipe.train("cartpole_ppo", steps=2048, overrides={"env.manager.type": "vector"})
    assert run.summary["env_step"] == 2048 and run.summary["best_eval_return"] > 0
