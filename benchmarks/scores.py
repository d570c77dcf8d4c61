"""Train presets to their budgets, and score the final weights on 20 fresh episodes. See docs/scores.md."""

import argparse
import logging
import statistics
import tempfile
import time
from pathlib import Path

import rlpipe
from rlpipe.config.loading import parse_assignment

PRESETS = [
    *("acrobot_ppo", "acrobot_dqn", "mountaincar_dqn", "pendulum_sac", "pendulum_td3"),
    *("lunarlander_ppo", "lunarlander_dqn", "hopper_ppo"),
]


def score(preset: str, seed: int, overrides: dict) -> tuple[float, float, float]:
    """The mean return, and the seconds of wall time and of CPU time that training took."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        run = rlpipe.train(preset, seed=seed, out=Path(scratch), overrides=overrides)
        seconds = run.summary["wall_seconds"], time.process_time() - began
        return rlpipe.evaluate(run.path, episodes=20, checkpoint="last", seed=seed).mean_return, *seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS, metavar="PRESET")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    for preset in args.presets:
        results = [score(preset, seed, dict(map(parse_assignment, args.set))) for seed in args.seeds]
        returns, wall, cpu = zip(*results, strict=True)
        cells = [f"{each:,.1f}" for each in (*returns, statistics.mean(returns))]
        print(
            f"| `{preset}` | {' | '.join(cells)} | {statistics.mean(wall):.0f} s | {statistics.mean(cpu):.0f} s |",
            flush=True,
        )
