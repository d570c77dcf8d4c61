"""Speed and resident memory in each tenth of a run ten times as long as the CartPole presets' budget. Linux only."""

import logging
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from resource import getpagesize

from rlpipe.config import compile_config, load_config
from rlpipe.framework import Task
from rlpipe.recipes import pipeline

STEPS = 1_000_000


def tenths(preset: str) -> list[tuple[float, int, float]]:
    """The CPU time, the env step and the megabytes, at the start and after each tenth."""
    marks: list[tuple[float, int, float]] = []

    def mark(ctx):
        if ctx.env_step >= len(marks) * STEPS / 10:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            marks.append((time.process_time(), ctx.env_step, pages * getpagesize() / 1e6))

    with tempfile.TemporaryDirectory() as scratch, Task().start() as task:
        changes = {"max_env_step": STEPS, "env.stop_value": None, "policy.compile": True, "exp_name": f"{scratch}/run"}
        changes["policy.eval.evaluator.eval_freq"] = 0  # its cost follows the length of the episodes
        task.use(task.serial(*pipeline(compile_config(load_config(preset, changes))), mark))
        task.run()
    return marks


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    for preset in ("cartpole_ppo", "cartpole_dqn"):
        marks = tenths(preset)
        print(preset, "steps/s:", *(f"{(b[1] - a[1]) / (b[0] - a[0]):,.0f}" for a, b in pairwise(marks)))
        print(preset, "MB:", *(f"{mark[2]:.0f}" for mark in marks[1:]), flush=True)
