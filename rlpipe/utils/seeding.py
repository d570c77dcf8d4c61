"""Independent random streams, each named by the run's seed, a purpose and a place in the job."""

import random
import sys
import zlib

import numpy as np


def seed_sequence(seed: int, purpose: str, *place: int) -> np.random.SeedSequence:
    """The root of one stream. Unlike `seed + index`, neighbouring seeds share nothing."""
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *place))


def integer_seeds(sequence: np.random.SeedSequence, count: int, bits: int = 32) -> list[int]:
    """Seeds below `2**bits` for `count` envs. An env's seed depends on its index, but not on `count`."""
    return [int(seed) % 2**bits for seed in sequence.generate_state(count)]


def seed_global_generators(seed: int) -> None:
    """Seed `random`, `np.random` and, if it is loaded, torch: for envs that draw from these and not `np_random`."""
    python, numpy, torch = integer_seeds(seed_sequence(int(seed), "global generators"), 3)
    random.seed(python)
    np.random.seed(numpy)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch)
