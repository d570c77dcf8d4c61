"""How much longer two runs take at once than one alone, on the workloads of throughput.py.

Each is timed beside a copy of itself, and beside a run that keeps one core busy. Run this on an otherwise idle machine.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

from throughput import HERE, measure

SMALL_RUN = ["train", HERE / "workloads/ppo_cartpole.yaml", "--set", "env.stop_value=null"]  # it never ends


def rate(workload: str, seconds: float, at_once: int = 1) -> float:
    with ThreadPoolExecutor(at_once) as pool:
        runs = [pool.submit(measure, "rlpipe", workload, seconds) for _ in range(at_once)]
    return mean(run.result()["steps_per_second"] for run in runs)


def rate_beside_small_run(workload: str, seconds: float) -> float:
    command = [sys.executable, "-m", "rlpipe", *SMALL_RUN]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, cwd=scratch, stdout=log, stderr=log) as other:
            try:
                result = rate(workload, seconds)
                has_ended = other.poll() is not None
            finally:
                other.kill()
        if has_ended:
            log.seek(0)
            sys.exit(f"The other run ended early:\n{log.read()}")
    return result


def slowdown(alone: list[float], shared: list[float]) -> str:
    ratios = [a / b for a, b in zip(alone, shared, strict=True)]
    return f"{median(shared):,.0f}, {median(ratios):.2f}x as long ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=["sac_pendulum", "dqn_images", "ppo_pong"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="timed in each run, after a warm-up as long")
    args = parser.parse_args()

    print("| Workload | Steps/s alone | Beside a copy | Beside ppo_cartpole |\n|---|--:|--:|--:|")
    for workload in args.workloads:
        alone, beside_copy, beside_small = [], [], []
        for _ in range(args.rounds):
            alone.append(rate(workload, args.seconds))
            beside_copy.append(rate(workload, args.seconds, at_once=2))
            beside_small.append(rate_beside_small_run(workload, args.seconds))
        shared = f"{slowdown(alone, beside_copy)} | {slowdown(alone, beside_small)}"
        print(f"| {workload} | {median(alone):,.0f} | {shared} |", flush=True)


if __name__ == "__main__":
    main()
