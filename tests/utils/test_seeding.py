import random

import numpy as np
import torch

from rlpipe.utils import set_pkg_seed
from rlpipe.utils.seeding import integer_seeds, seed_sequence


def test_streams_differ_by_seed_purpose_place_and_env():
    names = [(0, "collect", 0, 0), (1, "collect", 0, 0), (0, "learn", 0, 0), (0, "collect", 1, 0), (0, "collect", 0, 1)]
    assert len({seed for name in names for seed in integer_seeds(seed_sequence(*name), 4)}) == 20


def test_an_envs_seed_does_not_depend_on_the_env_count():
    assert integer_seeds(seed_sequence(0, "collect"), 8)[:3] == integer_seeds(seed_sequence(0, "collect"), 3)


def test_set_pkg_seed_seeds_every_global_generator():
    def draws(seed):
        set_pkg_seed(seed)
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    assert (draws(1) == draws(1)).all()
    assert (draws(1) != draws(2)).all()
