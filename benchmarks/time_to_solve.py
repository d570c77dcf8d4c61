"""Wall time from a command to a solved CartPole-v1, start-up included, beside Stable-Baselines3; and of `--help`.

Every run of rlpipe starts with nothing compiled.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from peers import peer_python

RLPIPE = [sys.executable, "-m", "rlpipe"]
TRAIN = [*RLPIPE, "train", "cartpole_ppo", "--set", "policy.eval.evaluator.confirm_episodes=0"]


def timed(command: list) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as scratch:
        env, began = {**os.environ, "XDG_CACHE_HOME": scratch}, time.perf_counter()
        output = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True, check=True).stdout
        return time.perf_counter() - began, output


if __name__ == "__main__":
    commands = {
        "rlpipe": [*TRAIN, "--seed"],
        "rlpipe with its TorchEnv": [*TRAIN, "--env", "rlpipe/CartPole-v1", "--seed"],
        "sb3": [peer_python("sb3"), Path(__file__).resolve().parent / "runners/solve_sb3.py"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for seed in range(5):
        for name, command in commands.items():
            elapsed, output = timed([*command, str(seed)])
            seconds[name].append(elapsed if output.startswith("Solved") else float("inf"))
            print(f"{name}, seed {seed}: {elapsed:.1f} s. {output.splitlines()[0]}", flush=True)
    print("Medians:", ", ".join(f"{name} {median(each):.1f} s" for name, each in seconds.items()))
    print(f"rlpipe --help: {median(timed([*RLPIPE, '--help'])[0] for _ in range(5)):.2f} s")
