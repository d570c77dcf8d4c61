"""A run's result does not depend on the units of observations or rewards."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

import rlpipe
from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.model import ObservationNormalizer
from rlpipe.policy.registry import algorithm
from rlpipe.run.weights import load_weights
from rlpipe.utils.settings import declared_keys

UNITS = (1.0, 1.0), (2.0**14, 2.0**-18), (2.0**-18, 2.0**14)  # powers of two, so that nothing rounds differently
BOX = partial(spaces.Box, -np.inf, np.inf)
SPACES = {
    "vector": BOX((3,)),
    "image": BOX((2, 5, 5)),
    "dict": spaces.Dict(a=BOX((2,)), b=spaces.Discrete(3), c=BOX((2, 2)), d=BOX((1, 5, 5))),
}


class Drift(gymnasium.Env):
    """Random observations whose last number is constant. The first rewards are all 0."""

    def __init__(self, obs_unit=1.0, reward_unit=1.0, kind="vector", discrete=True):
        self.obs_unit, self.reward_unit, self.steps = obs_unit, reward_unit, 0
        self.observation_space = SPACES[kind]
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (1,))

    def draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Discrete):
            return self.np_random.integers(3)
        values = self.np_random.normal(3, 2, space.shape).astype(np.float32)
        values.flat[-1] = 0.1
        return values * np.float32(self.obs_unit)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(self.observation_space), {}

    def step(self, action):
        self.steps += 1
        reward = float(self.steps > 10) * (self.np_random.normal() + float(np.sum(action)))
        return self.draw(self.observation_space), reward * self.reward_unit, self.steps % 7 == 0, False, {}


class Pair(ParallelEnv):
    """Two agents, each in a `Drift` of its own."""

    possible_agents = ("left", "right")
    metadata = {"name": "pair"}  # noqa: RUF012

    def __init__(self, *units):
        self.envs = {agent: Drift(*units) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        obs = {agent: env.reset(seed=seed and seed + len(agent))[0] for agent, env in self.envs.items()}
        return obs, {agent: {} for agent in obs}

    def step(self, actions):
        steps = [env.step(actions[agent]) for agent, env in self.envs.items()]
        self.agents = [] if steps[0][2] else self.agents
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*steps, strict=True))


class Flat(nn.Module):
    """A user's encoder, for one array or several."""

    output_size = 4

    def __init__(self, obs_shape):
        super().__init__()
        shapes = obs_shape if isinstance(obs_shape[0], list) else [obs_shape]
        self.linear = nn.Linear(sum(int(np.prod(shape)) for shape in shapes), 4)

    def forward(self, obs):
        parts = [part for _, part in obs.items()] if isinstance(obs, Batch) else [obs]
        return self.linear(torch.cat([part.flatten(1) for part in parts], 1))


def small(algo, **more):
    """Default settings, but for their sizes."""
    keys = {"model.encoder_hidden_size_list": [8], "learn.batch_size": 8, "eval.evaluator.eval_freq": 0, "tape": False}
    optional = {"collect.n_sample": 16, "learn.update_per_collect": 2, "learn.epoch_per_collect": 2}
    optional["random_collect_size"] = 16
    declared = set(declared_keys(algorithm(algo).Settings))
    keys |= {key: value for key, value in optional.items() if key in declared}
    return {"env": {"collector_env_num": 2}, "policy": {"type": algo, **keys, **more}}


def parameters(run):
    return torch.cat([each.flatten() for each in rlpipe.load_policy(run).policy.model.parameters()])


def assert_same_in_all_units(train):
    first, *others = (parameters(train(*units)) for units in UNITS)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("algo", "discrete"),
    [(algo, True) for algo in ("ppo", "ppg", "impala", "dqn", "c51", "iqn", "pqn", "discrete_sac")]
    + [(algo, False) for algo in ("ppo", "sac", "td3", "ddpg", "tqc")],
)
def test_every_online_algorithm_learns_the_same_weights(algo, discrete):
    assert_same_in_all_units(
        lambda *units: rlpipe.train(small(algo), env=partial(Drift, *units, discrete=discrete), steps=64)
    )


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("dict", {}),
        ("image", {}),
        ("vector", {"model.encoder": Flat}),
        ("image", {"model.encoder": Flat}),
        ("dict", {"model.encoder": Flat}),
        ("vector", {"priority": True, "nstep": 3}),
    ],
)
def test_with_other_observations_a_users_encoder_and_priorities(kind, more):
    config = small("dqn", **more)
    assert_same_in_all_units(lambda *units: rlpipe.train(config, env=partial(Drift, *units, kind), steps=64))


@pytest.mark.parametrize("algo", ["ippo", "mappo"])
def test_with_many_agents(algo):
    assert_same_in_all_units(lambda *units: rlpipe.train(small(algo), env=partial(Pair, *units), steps=64))


def test_with_overlap():
    config = small("ppo") | {"async_mode": True}
    assert_same_in_all_units(lambda *units: rlpipe.train(config, env=partial(Drift, *units), steps=64))


@pytest.mark.parametrize("algo", ["bc", "cql", "discrete_cql", "iql", "td3bc"])
def test_every_offline_algorithm_learns_the_same_weights(algo):
    def train(obs_unit, reward_unit):
        rng = np.random.default_rng(0)
        data = {
            "observations": np.float32(rng.normal(3, 2, (60, 3)) * obs_unit),
            "actions": rng.integers(3, size=60) if algo == "discrete_cql" else np.float32(rng.uniform(-1, 1, (60, 1))),
            "rewards": np.float32(rng.normal(size=60) * reward_unit),
            "terminals": np.arange(60) % 6 == 5,
        }
        return rlpipe.train(small(algo), dataset=data, updates=6)

    assert_same_in_all_units(train)


def test_a_loaded_policy_gives_values_in_the_envs_units():
    values = []
    for obs_unit, reward_unit in UNITS:
        policy = rlpipe.load_policy(rlpipe.train(small("dqn"), env=partial(Drift, obs_unit, reward_unit), steps=64))
        values.append(policy.inspect(np.float32([1, 2, 3]) * np.float32(obs_unit))["q_values"] / reward_unit)
    assert values[0].any() and np.array_equal(values[0], values[1]) and np.array_equal(values[0], values[2])


@pytest.mark.parametrize("was_scaled", [True, False])
def test_fine_tuning_keeps_the_unit_that_the_critic_counts_in(was_scaled):
    source = rlpipe.train(small("dqn", reward_norm=was_scaled), env=Drift, steps=64)
    tuned = rlpipe.train(small("dqn"), env=partial(Drift, 1, 100), steps=64, init_from=source)
    before, after = (load_weights(run.weights_path())[1]["reward_unit"] for run in (source, tuned))
    assert after == (before if was_scaled else 1) and (before not in (None, 1)) == was_scaled


def test_a_large_offset_is_removed_and_a_constant_gives_zero():
    layer, noise = ObservationNormalizer(2), torch.randn(1000, generator=torch.Generator().manual_seed(0))
    layer.observe(torch.stack([1000 + noise, torch.full((1000,), 0.1)], 1))
    expected = torch.tensor([[(1 - noise.mean()) / noise.std(correction=0), 0]])
    torch.testing.assert_close(layer(torch.tensor([[1001.0, 7.0]])), expected, atol=1e-3, rtol=0)


def test_a_loop_that_observes_nothing_takes_the_statistics_from_its_training_data():
    policy = algorithm("dqn")({"model": {"obs_shape": 1, "action_shape": 2, "normalize_obs": True}})
    for value in (100.0, 300.0):
        obs, flags = np.full((4, 1), value, np.float32), np.zeros(4, bool)
        rows = Batch(obs=obs, next_obs=obs, action=np.zeros(4, np.int64), reward=np.ones(4), terminated=flags)
        policy.train_on(rows, np.random.default_rng(0))
    assert policy.model.encoder[0](torch.tensor([[300.0]])).item() == pytest.approx(1)


class Shows(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space


PIXELS, COUNTS = spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.Box(0, 99, (2,), np.int64)


@pytest.mark.parametrize(
    ("space", "encoder", "expected"),
    [
        (BOX((3,)), None, True),
        (BOX((3, 8, 8)), None, True),
        (COUNTS, None, True),
        (COUNTS, Flat, False),  # they may be indices
        (PIXELS, None, False),
        (spaces.Discrete(4), None, False),
        (spaces.Dict(a=PIXELS, b=BOX((3,))), None, True),
        (spaces.Dict(a=spaces.MultiBinary(2), b=BOX((3,))), Flat, [False, True]),
        (spaces.Dict(a=spaces.Discrete(2), b=BOX((3,))), None, [False, True]),
    ],
)
def test_only_what_has_units_is_normalised(space, encoder, expected):
    config = {"env": {"env_id": partial(Shows, space)}, "policy": {"type": "dqn", "model": {"encoder": encoder}}}
    assert compile_config(config).policy.model.normalize_obs == expected
