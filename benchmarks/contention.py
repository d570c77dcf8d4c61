"""How much longer two runs take at once than one alone, on the workloads of throughput.py."""

import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

from throughput import measure


def rate(workload: str, at_once: int) -> float:
    with ThreadPoolExecutor(at_once) as pool:
        runs = [pool.submit(measure, "rlpipe", workload, 5) for _ in range(at_once)]
    return mean(run.result()["steps_per_second"] for run in runs)


if __name__ == "__main__":
    for workload in sys.argv[1:] or ["sac_pendulum", "ppo_pong"]:
        ratios = [rate(workload, 1) / rate(workload, 2) for _ in range(3)]
        print(f"{workload}: {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})", flush=True)
