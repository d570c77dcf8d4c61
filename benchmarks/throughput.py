"""Steady env steps per second of rlpipe and its peers on the same work, in alternating runs.

Run this on an otherwise idle machine. Every run of rlpipe starts with nothing compiled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml
from peers import PACKAGES, peer_python

HERE = Path(__file__).resolve().parent
WARM_UP_STEPS = {"ppo_cartpole": 2048, "dqn_cartpole": 1200, "sac_pendulum": 300, "ppo_pong": 1024, "ppo_tensors": 1}
PEERS_WITH = {"ppo_pong": ["sb3", "tianshou"], "ppo_tensors": []}  # SBX's PPO has no CNN, and no peer takes tensors


def measure(library: str, workload: str, seconds: float, device: str = "cpu") -> dict[str, float]:
    config = yaml.safe_load((HERE / "workloads" / f"{workload}.yaml").read_text())
    config["policy"]["device"] = device
    if workload == "ppo_tensors":
        config["env"]["kwargs"] = {"device": device}
    python = sys.executable if library == "rlpipe" else peer_python(library)
    runner = HERE / "runners" / f"run_{'sb3' if library == 'sbx' else library}.py"
    job = {"library": library, "config": config, "warm_up_steps": WARM_UP_STEPS[workload], "seconds": seconds}
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, runner, json.dumps({**job, "launched": time.time()})]
        env = {**os.environ, "XDG_CACHE_HOME": scratch}
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    if done.returncode or (library == "rlpipe" and "warning:" in done.stderr):
        sys.exit(f"{library} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def ratio(ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> str:
    ratios = [a["steps_per_second"] / b["steps_per_second"] for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WARM_UP_STEPS)}")
    parser.add_argument("--peers", nargs="*", default=list(PACKAGES), choices=list(PACKAGES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each run, after a warm-up as long")
    parser.add_argument("--device", default="cpu", help="of rlpipe and Stable-Baselines3")
    args = parser.parse_args()
    for peer in args.peers:
        peer_python(peer)

    print("| Workload | Library | Env steps/s | rlpipe is | Start-up | Peak memory |\n|---|---|--:|--:|--:|--:|")
    for workload in args.workloads or WARM_UP_STEPS:
        peers = [peer for peer in args.peers if peer in PEERS_WITH.get(workload, PACKAGES)]
        runs: dict[str, list[dict[str, float]]] = {library: [] for library in ("rlpipe", *peers)}
        for _ in range(args.rounds):
            for library, results in runs.items():
                results.append(measure(library, workload, args.seconds, args.device))
        for library, results in runs.items():
            rate, start_up, memory = (median(each[name] for each in results) for name in results[0])
            lead = "" if library == "rlpipe" else ratio(runs["rlpipe"], results)
            print(
                f"| {workload} | {library} | {rate:,.0f} | {lead} | {start_up:.1f} s | {memory:,.0f} MB |", flush=True
            )


if __name__ == "__main__":
    main()
