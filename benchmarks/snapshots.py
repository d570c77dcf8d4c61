"""The share of wall time that snapshots take at their default settings, in two DQN presets.

Pong fills its replay buffer by random play, which takes less than the minute before the first snapshot. So each
snapshot of Pong holds 100,000 transitions, and the first two write every byte, since a slot is new to each.
Evaluation is off, and the runs are short, so the snapshot at the end weighs more than it usually would.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from rlpipe.config import compile_config, load_config
from rlpipe.framework import Task
from rlpipe.framework.session.recovery import Snapshots
from rlpipe.recipes import pipeline
from rlpipe.run import Run


def measure(preset: str, seconds: float, overrides: dict, folder: str) -> str:
    endless = {"exp_name": folder, "max_env_step": None, "policy.eval.evaluator.eval_freq": 0}
    cfg = compile_config(load_config(preset, {**endless, **overrides}))
    taken, take, task = [], Snapshots.take, Task()

    def timed(snapshots, run):
        began = time.perf_counter()
        whole = take(snapshots, run)
        rows = min(task.ctx.env_step, cfg.policy.other.replay_buffer.replay_buffer_size)
        taken.append((time.perf_counter() - began, rows))
        return whole

    def stop(ctx):
        task.finish = task.session.store.wall_seconds >= seconds

    with patch.object(Snapshots, "take", timed), task.start():
        for middleware in [*pipeline(cfg), stop]:
            task.use(middleware)
        task.run()
    run, (costs, rows) = Run(task.run_path), zip(*taken, strict=True)
    wall, size = run.summary["wall_seconds"], sum(path.stat().st_size for path in run.snapshot_dir.rglob("*.*"))
    cells = [f"`{preset}`", f"{min(rows):,}", f"{wall:.0f}", ", ".join(f"{cost:.2f}" for cost in costs)]
    cells += [f"{sum(costs[:-1]) / wall:.2%}", f"{sum(costs) / wall:.2%}", f"{size / 1e6:,.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs=2, default=[65, 150], metavar=("CARTPOLE", "PONG"))
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure, with 2.5 GB free")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    print("| Preset | Fewest transitions | Run, s | Each snapshot, s | Periodic | With the last | On disk, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    workloads = {"cartpole_dqn": {}, "pong_dqn": {"policy.random_collect_size": 100_000}}
    for (preset, overrides), seconds in zip(workloads.items(), args.seconds, strict=True):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            print(measure(preset, seconds, overrides, folder), flush=True)


if __name__ == "__main__":
    main()
