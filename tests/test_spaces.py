"""Any supported space trains, is saved, loads and acts."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlpipe
from rlpipe.data import Batch
from rlpipe.data.batch import leaves
from rlpipe.envs import SerialEnvManager, SubprocessEnvManager, VectorEnvManager
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.run.weights import load_weights
from tests.envs.helpers import trajectory
from tests.kit import same_weights, settings
from tests.spaces import ACTIONS, Generated


def config(algo, number):
    env = {"env.env_id": "tests.spaces:Generated-v0", "env.kwargs": {"number": number, "algo": algo}}
    return settings(algo, env | ({"policy.random_collect_size": 8} if algo in ("dqn", "sac", "td3") else {}))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("number", range(8))
@pytest.mark.parametrize("algo", ACTIONS)
def test_generated_spaces_train_load_and_act_legally(algo, number):
    run = rlpipe.train(config(algo, number), steps=24)
    assert run.summary["train_iter"] >= 2
    env, policy = Generated(number, algo), rlpipe.load_policy(run.path)
    assert (policy.env.observation_space, policy.env.action_space) == (env.observation_space, env.action_space)
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        action = policy.act(obs)
        assert action in env.action_space
        obs = env.step(action)[0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("algo", "number"), [("ppo", 8), ("ppo", 9), ("ppo", 10), ("dqn", 8), ("sac", 8)])
def test_generated_spaces_resume_bit_for_bit(algo, number):
    runs = [
        rlpipe.train(config(algo, number), steps=32),
        rlpipe.resume(rlpipe.train(config(algo, number), steps=16), steps=32),
    ]
    assert same_weights(*(load_weights(run.weights_path("last"))[0] for run in runs))


def test_descriptions_survive_json():
    for number in range(100):
        env = Generated(number)
        description = EnvDescription(None, env.observation_space, env.action_space)
        assert EnvDescription.from_json(json.loads(json.dumps(description.to_json()))) == description


def arrays(played):
    first, steps = played
    fields = [first, *[field for step in steps for field in step[:5]]]
    return [(path, array.tolist()) for field in fields for path, array in leaves(field)]


@pytest.mark.parametrize(
    "manager",
    [
        lambda make: SubprocessEnvManager([make] * 3, {"workers": 2}),
        *[
            lambda make, mode=mode: VectorEnvManager(lambda n: SyncVectorEnv([make] * n, autoreset_mode=mode), 3)
            for mode in AutoresetMode
        ],
    ],
    ids=["subprocess", *[mode.name for mode in AutoresetMode]],
)
def test_every_manager_gives_the_same_nested_trajectories(manager):
    def nested(number):
        env = Generated(number)
        return all(isinstance(each, spaces.Dict | spaces.Tuple) for each in (env.observation_space, env.action_space))

    make = partial(Generated, next(filter(nested, range(0, 400, 4))))
    assert arrays(trajectory(manager(make), 14)) == arrays(trajectory(SerialEnvManager([make] * 3), 14))


def test_a_nested_observation_keeps_its_names():
    class Nested(Generated):
        def __init__(self):
            inner = spaces.Tuple([spaces.Discrete(2, start=5), spaces.MultiDiscrete([[2], [3]])])
            self.observation_space = spaces.Dict(camera=spaces.Box(0, 255, (4, 5, 3), np.uint8), inner=inner)
            self.action_space = spaces.Box(-1, 1)

        def reset(self, **_):
            return {"inner": (6, np.array([[0], [2]])), "camera": np.ones((4, 5, 3), np.uint8)}, {}

    with closing(SerialEnvManager([Nested])) as envs:
        obs = envs.reset([0])
    assert isinstance(obs, Batch)
    assert (obs.camera.shape, obs.camera.dtype) == ((1, 3, 4, 5), np.uint8)
    assert (obs.inner["0"].tolist(), obs.inner["1"].tolist()) == ([[0, 1]], [[1, 0, 0, 0, 1]])
