"""The time of a sweep of 3 seeds by 2 learning rates with `--jobs 2`, as a share of that with `--jobs 1`."""

import logging
import tempfile
import time
from statistics import median

import rlpipe


def seconds(jobs: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        began, grid = time.perf_counter(), {"policy.learn.learning_rate": [3e-4, 1e-3]}
        unending = {"env.stop_value": None}
        rlpipe.sweep("cartpole_ppo", out=out, seeds=range(3), grid=grid, steps=30_000, overrides=unending, jobs=jobs)
        return time.perf_counter() - began


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    seconds(2)  # which fills the cache of compiled code
    shares = [seconds(2) / seconds(1) for _ in range(3)]
    print(f"{median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})")
