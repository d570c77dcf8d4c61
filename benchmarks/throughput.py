"""Steady env steps per second of rlpipe and Stable-Baselines3 on the same work, in alternating runs.

The peer is installed in a venv of its own under .peers/ on first use. Run this on an otherwise idle machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = {"ppo_cartpole": 2048, "dqn_cartpole": 1200, "ppo_pong": 1024}
PEER_PACKAGES = {"sb3": ["stable-baselines3", "ale-py", "opencv-python-headless"]}


def peer_python(peer: str) -> Path:
    venv = HERE.parent / ".peers" / peer
    if not (venv / "installed").exists():
        print(f"Installing {peer} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pins = ["--constraint", HERE.parent / "constraints.txt"]
        subprocess.run([venv / "bin/pip", "install", "--quiet", *pins, *PEER_PACKAGES[peer]], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


def measure(python: Path | str, library: str, workload: str, seconds: float) -> float:
    config = json.dumps(yaml.safe_load((HERE / "workloads" / f"{workload}.yaml").read_text()))
    command = [python, HERE / "runners" / f"run_{library}.py", config, str(WARM_UP_STEPS[workload]), str(seconds)]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{library} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])["steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WARM_UP_STEPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="timed in each run, after its warm-up")
    args = parser.parse_args()
    pythons = {"rlpipe": sys.executable, "sb3": peer_python("sb3")}

    print("| Workload | rlpipe | SB3 | Ratio, median (range) |\n|---|--:|--:|--:|")
    for workload in args.workloads or WARM_UP_STEPS:
        rounds = [
            [measure(python, library, workload, args.seconds) for library, python in pythons.items()]
            for _ in range(args.rounds)
        ]
        ours, theirs = (statistics.median(rates) for rates in zip(*rounds, strict=True))
        ratios = [a / b for a, b in rounds]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {workload} | {ours:,.0f} | {theirs:,.0f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
