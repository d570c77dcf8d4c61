import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from numpy.typing import NDArray

import rlpipe
from rlpipe import UsageError
from rlpipe.envs.factory import make_env, make_manager
from tests.kit import settings
from tests.toys import Counter


def test_keyword_arguments_and_wrappers_apply_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "my_wrappers.py").write_text(
        "from gymnasium import wrappers\nscaled = lambda env, by: wrappers.TransformReward(env, lambda r: by * r)"
    )
    wrappers = [{"ClipReward": {"max_reward": 0.5}}, {"my_wrappers:scaled": {"by": 6}}, "TimeAwareObservation"]
    cfg = {"env_id": "CartPole-v1", "kwargs": {"max_episode_steps": 1}, "wrappers": wrappers}
    with closing(make_manager(cfg, 1)) as envs:
        envs.reset([0])
        step = envs.step(np.zeros(1, int))
    assert (step.reward.tolist(), step.truncated.tolist(), step.next_obs.shape) == ([3], [True], (1, 5))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("ClipRewards", "names ClipRewards, but"),
        ("nowhere:Wrapper", "No module named 'nowhere'"),
        ({"ClipReward": {"most": 1}}, "ClipReward with .* 'most'"),
        ({"name": "ClipReward", "kwargs": {}}, "write a name, or"),
    ],
)
def test_a_bad_wrapper_is_explained(entry, message):
    with pytest.raises(UsageError, match=message):
        make_env({"env_id": "CartPole-v1", "wrappers": [entry]})


def test_a_list_becomes_the_tuple_that_a_wrapper_asks_for():
    wrappers = [{"ReshapeObservation": {"shape": [2, 2]}}]
    assert make_env({"env_id": "CartPole-v1", "wrappers": wrappers}).observation_space.shape == (2, 2)
    wrappers = [{"ResizeObservation": {"shape": [12, 12]}}]
    cfg = {"env_id": "tests.envs.test_images:Camera-v0", "kwargs": {"kind": "pixels"}, "wrappers": wrappers}
    assert make_env(cfg).reset(seed=0)[0].shape == (12, 12, 3)


def picky(env=None, *, goal, walls):
    assert (goal, walls) == ((1, 2), [(3, 4), {"door": (5,)}])
    return env or Counter()


gymnasium.register("Picky-v0", picky)


def test_tuples_and_lists_come_back_from_a_stored_config_as_they_were(caplog):
    caplog.set_level("INFO", "rlpipe")
    arguments = {"goal": (1, 2), "walls": [(3, 4), {"door": (5,)}]}
    overrides = {"env.env_id": "Picky-v0", "env.kwargs": arguments, "env.wrappers": [{f"{__name__}:picky": arguments}]}
    run = rlpipe.train(settings("dqn", overrides), steps=8)
    for steps in (16, 24):
        assert rlpipe.resume(run, steps=steps).summary["env_step"] == steps
    assert rlpipe.evaluate(run.path).mean_return == 3
    assert [each for each in caplog.messages if each.startswith("env.")] == []


def weigh(env, weights: np.ndarray):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * weights.sum())


def weigh_typed(env, weights: NDArray[np.float32] | None = None):
    assert weights.dtype == np.float32
    return weigh(env, weights)


def weigh_unannotated(env, weights):
    return weights.shape and env


@pytest.mark.parametrize("name", ["weigh", "weigh_typed"])
def test_a_list_becomes_the_array_that_a_wrapper_asks_for(name):
    env = make_env({"env_id": "CartPole-v1", "wrappers": [{f"{__name__}:{name}": {"weights": [0.5, 2]}}]})
    env.reset(seed=0)
    assert env.step(0)[1] == 2.5


def test_a_wrapper_that_fails_on_a_list_is_named_with_the_way_to_write_an_array():
    with pytest.raises(UsageError, match=r"weigh_unannotated .*AttributeError.*test_wrappers.py:\d+.*__array__"):
        make_env({"env_id": "CartPole-v1", "wrappers": [{f"{__name__}:weigh_unannotated": {"weights": [1]}}]})
