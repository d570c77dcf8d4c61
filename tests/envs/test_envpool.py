"""EnvPool takes its seed when it is made."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

import rlpipe
from rlpipe.envs import VectorEnvManager, make_manager
from tests.kit import settings


class Pool(gymnasium.vector.SyncVectorEnv):
    """A stand-in, which refuses a seed in `reset`."""

    def __init__(self, num_envs, seed=42):
        super().__init__([lambda: gymnasium.make("CartPole-v1")] * num_envs)
        self.all_env_ids = np.arange(num_envs)
        super().reset(seed=seed)

    def reset(self, *, seed=None, options=None):
        assert seed is None
        return super().reset(options=options)


gymnasium.register("Pool-v0", vector_entry_point=Pool)


def starts(envs):
    """The first observations after resets with the seeds 0, 2 and 0."""
    with closing(envs):
        return [envs.reset([seed] * 2).tolist() for seed in (0, 2, 0)]


@pytest.mark.parametrize("env", [Pool, "Pool-v0"])
def test_each_reset_follows_its_seed(env):
    first, other, again = starts(make_manager({"env_id": env}, 2))
    assert first == again != other


def test_a_seed_in_kwargs_is_kept():
    first, other, _ = starts(make_manager({"env_id": Pool, "kwargs": {"seed": 5}}, 2))
    assert first == other


def test_runs_differ_by_seed_and_evaluations_repeat():
    seen = []
    for seed in 0, 1:
        note = [lambda ctx: seen.append(ctx.trajectories.obs[0].tolist())]
        run = rlpipe.train(settings("ppo"), env=Pool, steps=8, seed=seed, middleware=note)
    assert seen[0] != seen[1]
    first, other, again = (rlpipe.evaluate(run, seed=seed).returns for seed in (0, 1, 0))
    assert first == again != other


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_real_pool_is_seeded_though_its_function_takes_no_seed(wrapped):
    envpool = pytest.importorskip("envpool")

    def make(count):
        pool = envpool.make("CartPole-v1", env_type="gymnasium", num_envs=count)
        return gymnasium.vector.VectorWrapper(pool) if wrapped else pool

    first, other, again = starts(VectorEnvManager(make, 2))
    assert first == again != other
