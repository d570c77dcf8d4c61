"""The env step at which each preset's evaluation first reaches its stop value, on seeds 0 to 4."""

import argparse
import logging
import tempfile
from pathlib import Path

import rlpipe

PRESETS = ["cartpole_ppo", "cartpole_dqn", "cartpole_ppg", "pendulum_ppo"]
UNCONFIRMED = {"policy.eval.evaluator.confirm_episodes": 0}


def steps_to_solve(preset: str, seed: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        summary = rlpipe.train(preset, seed=seed, out=Path(scratch), overrides=UNCONFIRMED).summary
    return f"{summary['env_step']:,}" if summary["status"] == "solved" else "not solved"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS, metavar="PRESET")
    logging.basicConfig(level=logging.WARNING)
    for preset in parser.parse_args().presets:
        print(f"| `{preset}` | {' | '.join(steps_to_solve(preset, seed) for seed in range(5))} |", flush=True)
