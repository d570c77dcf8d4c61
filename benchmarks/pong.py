"""Train `pong_ppo_cpu`, and print when the mean of the last 20 training games passes each mark. See docs/scores.md."""

import argparse
import statistics
import time
from collections import deque

from rlpipe.config import compile_config, load_config
from rlpipe.config.loading import parse_assignment
from rlpipe.framework import task
from rlpipe.recipes import pipeline
from rlpipe.utils import set_pkg_seed

MARKS, EVERY = (0, 17, 19), 100_000


class Scoreboard:
    def __init__(self):
        self.games, self.marks, self.next_line, self.began = deque(maxlen=20), list(MARKS), EVERY, time.monotonic()

    def __call__(self, ctx):
        self.games.extend(game.score for game in ctx.finished_episodes)
        mean = statistics.mean(self.games) if len(self.games) == self.games.maxlen else -21
        when = f"{ctx.env_step:,} steps, {(time.monotonic() - self.began) / 60:.1f} minutes"
        if self.marks and mean >= self.marks[0]:
            print(f"Reached {self.marks.pop(0)} at {when} ({time.process_time() / 60:.1f} of CPU)", flush=True)
        if ctx.env_step >= self.next_line:
            self.next_line += EVERY
            print(f"{mean:.1f} at {when}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="pong_ppo_cpu")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    cfg = compile_config(load_config(args.preset, dict(map(parse_assignment, args.set))))
    with task.start():
        set_pkg_seed(cfg.seed)
        for each in (*pipeline(cfg), Scoreboard()):
            task.use(each)
        task.run()
