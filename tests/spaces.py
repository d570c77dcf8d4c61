"""Envs over generated spaces. Importing this module registers `tests.spaces:Generated-v0`."""

import gymnasium
import numpy as np
from gymnasium import spaces


def box(rng, bounded=False):
    shape = [(), (3,), (2, 3), (2, 1, 2, 2)][rng.integers(4)]
    dtype = [np.float32, np.float64, np.float16, np.int8, np.int64, np.uint8, np.uint16][rng.integers(7)]
    if np.dtype(dtype).kind == "f" and not bounded and rng.random() < 0.4:
        return spaces.Box(*[(-np.inf, np.inf), (3, np.inf), (-np.inf, -2)][rng.integers(3)], shape, dtype)
    low = np.array(rng.integers(0, 5, shape) - 4 * (np.dtype(dtype).kind != "u"), dtype)
    return spaces.Box(low, np.array(low + rng.integers(1, 5, shape), dtype), shape, dtype)


def image(rng):
    shape = [(3, 6, 7), (6, 7, 3), (7, 7), (2, 6, 6, 3), (40, 36, 1)][rng.integers(5)]
    return spaces.Box(0, 255, shape, np.uint8) if rng.random() < 0.7 else spaces.Box(0, 1, (5, 5, 2))


def discrete(rng):
    return spaces.Discrete(rng.integers(1, 5), start=rng.integers(-3, 4))


def multi_discrete(rng):
    shape = [(1,), (3,), (2, 2)][rng.integers(3)]
    return spaces.MultiDiscrete(rng.integers(1, 4, shape), np.int32, start=rng.integers(-2, 3, shape))


def multi_binary(rng):
    return spaces.MultiBinary([1, 3, (2, 2)][rng.integers(3)])


def generated(rng, leaves, depth):
    if not depth or rng.random() < 0.45:
        return leaves[rng.integers(len(leaves))](rng)
    parts = [generated(rng, leaves, depth - 1) for _ in range(rng.integers(1, 4))]
    names = ["items", "b.c", "A z"]  # in no order, and awkward as attributes or paths
    return spaces.Tuple(parts) if rng.random() < 0.5 else spaces.Dict(list(zip(names, parts, strict=False)))


ACTIONS = {
    "ppo": ([box, discrete, multi_discrete, multi_binary], 2),
    "ppg": ([box, discrete, multi_discrete, multi_binary], 1),
    "dqn": ([discrete, multi_discrete, multi_binary], 0),
    "sac": ([lambda rng: box(rng, bounded=True)], 0),
    "td3": ([lambda rng: box(rng, bounded=True)], 0),
}


class Generated(gymnasium.Env):
    """Refuses an action outside its space. Rewards and flags come in each of the forms that envs use."""

    def __init__(self, number=0, algo="ppo"):
        rng = np.random.default_rng([number, *algo.encode()])
        self.observation_space = generated(rng, [box, image, discrete, multi_discrete, multi_binary], 2)
        self.action_space = generated(rng, *ACTIONS[algo])
        self.form = [lambda x: x, lambda x: np.array(x)[()], np.array, lambda x: np.array([x])][number % 4]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.count += 1
        outcome = self.count, bool(self.np_random.random() < 0.1), self.count >= 6
        return self.observation_space.sample(), *map(self.form, outcome), {}


gymnasium.register("Generated-v0", Generated, disable_env_checker=True)
