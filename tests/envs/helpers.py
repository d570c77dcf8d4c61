"""Playing a manager at random, and comparing what comes out."""

from contextlib import closing

import numpy as np


def trajectory(envs, steps, seed=0):
    """The first observations and then each `Step`, under seeded random actions. It closes the manager."""
    rng = np.random.default_rng(seed)
    with closing(envs):
        first = envs.reset([seed * 100 + index for index in range(envs.num_envs)])
        return first, [envs.step(envs.description.actions.sample(envs.num_envs, rng)) for _ in range(steps)]


def assert_same_trajectory(ours, theirs):
    np.testing.assert_array_equal(ours[0], theirs[0], strict=True)
    for step, other in zip(ours[1], theirs[1], strict=True):
        assert step.episodes == other.episodes and step.valid is other.valid is None
        for array, expected in zip(step[:5], other[:5], strict=True):
            assert array.dtype == expected.dtype and np.array_equal(array, expected)
