"""Steady env steps, or offline updates, per second of rlpipe and its peers on the same work, in alternating runs.

Run this on an otherwise idle machine. Every run of rlpipe starts with nothing compiled.

Rejax and RLtools compile their envs too. Beside them rlpipe runs its bundled TorchEnv, and both sides get one core.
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
from typing import Any

import numpy as np
import yaml
from datasets import made_up_rows
from peers import PACKAGES, peer_python

HERE = Path(__file__).resolve().parent
ONLINE = ["sb3", "sbx", "tianshou"]
COMPILED_ENVS = {"rejax": "gymnax's {}", "rltools": "RLtools' {}"}  # the peers that have them, and their names
TORCH_ENV = "rlpipe/{}"
ONE_CORE_WARM_UP = 15  # seconds; rlpipe compiles while it trains, and there the compiler shares its core
WORKLOADS = {  # the steps of warm-up, and the peers that can do the work
    "ppo_cartpole": (2048, [*ONLINE, "rejax"]),
    "dqn_cartpole": (1200, [*ONLINE, "rejax"]),
    "sac_pendulum": (300, [*ONLINE, "rejax", "rltools"]),
    "ppo_small": (8192, ["rltools"]),
    "sac_small": (200, ["rltools"]),
    "dqn_images": (80, []),
    "ppo_pong": (1024, ["sb3", "tianshou"]),
    "ppo_tensors": (1, []),
    "her_pointmaze": (2500, ["sb3"]),
    **{f"{name}_offline": (100, ["d3rlpy"]) for name in ("bc", "cql", "iql", "td3bc")},
}


def read_workload(workload: str) -> dict[str, Any]:
    return yaml.safe_load((HERE / "workloads" / f"{workload}.yaml").read_text())


def env_name(library: str, workload: str, compiled_env: bool) -> str:
    name = read_workload(workload)["env"].get("env_id", "")
    if not compiled_env:
        return name
    return (TORCH_ENV if library == "rlpipe" else COMPILED_ENVS[library]).format(name)


def use_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure(
    library: str, workload: str, seconds: float, device: str = "cpu", compiled_env: bool = False
) -> dict[str, float]:
    """Time one run in a process of its own. With `compiled_env` it has one core, and rlpipe uses its TorchEnv."""
    config = read_workload(workload)
    config["policy"]["device"] = device
    if workload == "ppo_tensors":
        config["env"]["kwargs"] = {"device": device}
    warm_up_seconds = seconds
    if compiled_env and library == "rlpipe":
        warm_up_seconds = max(seconds, ONE_CORE_WARM_UP)
        config["env"]["env_id"] = env_name(library, workload, compiled_env)
    python = sys.executable if library == "rlpipe" else peer_python(library)
    runner = HERE / "runners" / f"run_{'sb3' if library == 'sbx' else library}.py"
    job = {"library": library, "workload": workload, "config": config}
    job |= {"warm_up_steps": WORKLOADS[workload][0], "warm_up_seconds": warm_up_seconds, "seconds": seconds}
    with tempfile.TemporaryDirectory() as scratch:
        if "dataset" in config["policy"]:
            np.savez(Path(scratch, config["policy"]["dataset"]), **made_up_rows(100_000))
        command = [python, runner, json.dumps({**job, "launched": time.time()})]
        env = {**os.environ, "XDG_CACHE_HOME": scratch}
        pin = use_one_core if compiled_env else None
        done = subprocess.run(command, cwd=scratch, env=env, preexec_fn=pin, capture_output=True, text=True)
    if done.returncode or (library == "rlpipe" and "warning:" in done.stderr):
        sys.exit(f"{library} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def ratio(ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> str:
    ratios = [a["steps_per_second"] / b["steps_per_second"] for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def compare(workload: str, peers: list[str], args: argparse.Namespace, compiled_env: bool) -> None:
    """Run rlpipe and these peers in turn, and print a row for each."""
    runs: dict[str, list[dict[str, float]]] = {library: [] for library in ("rlpipe", *peers)}
    for _ in range(args.rounds):
        for library, results in runs.items():
            results.append(measure(library, workload, args.seconds, args.device, compiled_env))
    cores = 1 if compiled_env else len(os.sched_getaffinity(0))
    for library, results in runs.items():
        rate, start_up, memory = (median(each[name] for each in results) for name in results[0])
        lead = "" if library == "rlpipe" else ratio(runs["rlpipe"], results)
        setting = f"{workload} | {library} | {env_name(library, workload, compiled_env)} | {cores}"
        print(f"| {setting} | {rate:,.0f} | {lead} | {start_up:.1f} s | {memory:,.0f} MB |", flush=True)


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

    print("| Workload | Library | Env | Cores | Steps/s | rlpipe is | Start-up | Peak memory |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for workload in args.workloads or WORKLOADS:
        peers = [peer for peer in args.peers if peer in WORKLOADS[workload][1]]
        compiled = [peer for peer in peers if peer in COMPILED_ENVS]
        others = [peer for peer in peers if peer not in COMPILED_ENVS]
        if others or not compiled:
            compare(workload, others, args, compiled_env=False)
        if compiled:
            compare(workload, compiled, args, compiled_env=True)


if __name__ == "__main__":
    main()
