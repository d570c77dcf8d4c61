"""Independent random streams, each named by the run's seed, a purpose and a place in the job."""

import zlib

import numpy as np


def seed_sequence(seed: int, purpose: str, *place: int) -> np.random.SeedSequence:
    """The root of one stream. Unlike `seed + index`, neighbouring seeds share nothing."""
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *place))


def integer_seeds(sequence: np.random.SeedSequence, count: int) -> list[int]:
    """Seeds for `count` envs. An env's seed depends on its index, but not on `count`."""
    return [int(seed) for seed in sequence.generate_state(count)]
