"""The resident memory that a replay buffer of Pong transitions adds to a process. Linux only.

The first 100,000 transitions are played, at random. Beyond those, the first few thousand are pushed repeatedly.
"""

import argparse
import itertools
from contextlib import closing
from pathlib import Path

import numpy as np

from rlpipe.data import Batch, ReplayBuffer
from rlpipe.envs.factory import make_manager

ENVS, PLAYED, RECORDED_STEPS = 8, 100_000, 500


def resident_mb() -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmRSS"].split()[0]) * 1024 / 1e6


def pong_steps(envs):
    rng, obs = np.random.default_rng(0), envs.reset(range(ENVS))
    while True:
        action = envs.description.actions.sample(ENVS, rng)
        step = envs.step(action)
        outcome = {name: getattr(step, name) for name in ("reward", "next_obs", "terminated", "truncated")}
        yield Batch.stack([Batch(obs=obs, action=action, stream=np.arange(ENVS), **outcome)])
        obs = step.obs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=PLAYED, help="the buffer's; 1000000 needs 7.5 GB of free memory")
    size = parser.parse_args().size
    print("| Transitions | Added RSS, MB | Bytes each | Whole process, MB |\n|--:|--:|--:|--:|")
    with closing(make_manager({"env_id": "PongNoFrameskip-v4"}, ENVS)) as envs:
        steps = pong_steps(envs)
        recorded = list(itertools.islice(steps, RECORDED_STEPS if size > PLAYED else 1))
        played = itertools.islice(itertools.chain(recorded, steps), PLAYED // ENVS)
        before, buffer = resident_mb(), ReplayBuffer(size)
        marks = [mark for mark in (PLAYED, 250_000, 500_000) if mark < size] + [size]
        batches = itertools.chain(played, itertools.cycle(recorded))
        for mark in marks:
            while len(buffer) < mark:
                buffer.push(next(batches))
            added = resident_mb() - before
            print(f"| {mark:,} | {added:,.0f} | {added * 1e6 / mark:,.0f} | {resident_mb():,.0f} |", flush=True)


if __name__ == "__main__":
    main()
