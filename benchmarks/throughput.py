"""Steady env steps, or offline updates, per second of rlpipe and its peers on the same work, in alternating runs.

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

import numpy as np
import yaml
from datasets import made_up_rows
from peers import PACKAGES, peer_python

HERE = Path(__file__).resolve().parent
ONLINE = ["sb3", "sbx", "tianshou"]
WORKLOADS = {  # the steps of warm-up, and the peers that can do the work
    "ppo_cartpole": (2048, ONLINE),
    "dqn_cartpole": (1200, ONLINE),
    "sac_pendulum": (300, ONLINE),
    "ppo_pong": (1024, ["sb3", "tianshou"]),
    "ppo_tensors": (1, []),
    "her_pointmaze": (2500, ["sb3"]),
    **{f"{name}_offline": (100, ["d3rlpy"]) for name in ("bc", "cql", "iql", "td3bc")},
}


def measure(library: str, workload: str, seconds: float, device: str = "cpu") -> dict[str, float]:
    config = yaml.safe_load((HERE / "workloads" / f"{workload}.yaml").read_text())
    config["policy"]["device"] = device
    if workload == "ppo_tensors":
        config["env"]["kwargs"] = {"device": device}
    python = sys.executable if library == "rlpipe" else peer_python(library)
    runner = HERE / "runners" / f"run_{'sb3' if library == 'sbx' else library}.py"
    job = {"library": library, "config": config, "warm_up_steps": WORKLOADS[workload][0], "seconds": seconds}
    with tempfile.TemporaryDirectory() as scratch:
        if "dataset" in config["policy"]:
            np.savez(Path(scratch, config["policy"]["dataset"]), **made_up_rows(100_000))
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
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--peers", nargs="*", default=list(PACKAGES), choices=list(PACKAGES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each run, after a warm-up as long")
    parser.add_argument("--device", default="cpu", help="of rlpipe and Stable-Baselines3")
    args = parser.parse_args()
    for peer in args.peers:
        peer_python(peer)

    print("| Workload | Library | Steps/s | rlpipe is | Start-up | Peak memory |\n|---|---|--:|--:|--:|--:|")
    for workload in args.workloads or WORKLOADS:
        peers = [peer for peer in args.peers if peer in WORKLOADS[workload][1]]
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
