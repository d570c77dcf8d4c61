"""What a job of several processes gains and costs, as a Markdown table."""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

from rlpipe.framework import launch

SECONDS = 10


def stopwatch(exchanger, collectors, rates):
    """A learner's middleware that measures env steps a second, once every collector is under way."""
    from rlpipe.framework import task

    start = None

    def measure(ctx):
        nonlocal start
        now = time.perf_counter()
        if start is None:
            if sum(node["consumed"] > 0 for node in exchanger.summary_fields["nodes"].values()) == collectors:
                start = now, ctx.env_step
        elif now - start[0] >= SECONDS:
            rates.append((ctx.env_step - start[1]) / (now - start[0]))
            task.finish = True

    measure.role = "learner"
    return measure


def steps_per_second(pipeline, collectors):
    """Be one node of a job whose first middleware is the exchanger."""
    from rlpipe.framework import task

    rates = []
    with task.start():
        task.add_role("collector" if task.router.node_id else "learner")
        for middleware in (*pipeline, stopwatch(pipeline[0], collectors, rates)):
            task.use(middleware)
        task.run()
    return rates[0] if rates else None


def slow_env_node(collectors, sleep=0.005):
    """The preset `cartpole_dqn`, learning from the start, with one env for each collector."""
    import gymnasium
    from gymnasium.envs.classic_control import CartPoleEnv

    from rlpipe.config import compile_config, load_config
    from rlpipe.recipes import pipeline

    class SlowCartPole(CartPoleEnv):
        def step(self, action):
            time.sleep(sleep)
            return super().step(action)

    gymnasium.register("SlowCartPole-v0", SlowCartPole, max_episode_steps=500)
    overrides = {"env.env_id": "SlowCartPole-v0", "env.collector_env_num": 1, "policy.random_collect_size": 0}
    cfg = compile_config(load_config("cartpole_dqn", overrides))
    return steps_per_second(list(pipeline(cfg, exchanges=True)), collectors)


def image_node():
    """Rollouts of 32 steps of 8 Atari envs, to a learner that only takes them."""
    import numpy as np

    from rlpipe.data import Batch
    from rlpipe.framework.middleware import ContextExchanger

    obs, next_obs = np.random.default_rng(0).integers(256, size=(2, 32, 8, 4, 84, 84), dtype=np.uint8)

    def collect(ctx):
        ctx.trajectories = Batch(obs=obs, next_obs=next_obs, reward=np.zeros((32, 8), np.float32))

    collect.role = "collector"
    rate = steps_per_second([ContextExchanger(), collect], collectors=1)
    return rate and rate * 2 * obs[0, 0].nbytes / 1e6


def waiting_node():
    """A learner that waits for a collector, or an evaluator that waits for its weights."""
    from rlpipe.framework import task
    from rlpipe.framework.middleware import ContextExchanger

    shares = []

    def measure():
        time.sleep(SECONDS / 2)  # the others' start
        cpu, wall = time.process_time(), time.perf_counter()
        time.sleep(SECONDS)
        shares.append((time.process_time() - cpu) / (time.perf_counter() - wall))
        time.sleep(SECONDS / 2)  # the others' measurements
        task.finish = True

    with task.start():
        task.add_role("evaluator" if task.router.node_id else "learner")
        task.use(ContextExchanger())
        threading.Thread(target=measure, daemon=True).start()
        task.run()
    return shares[0]


def scaling():
    one, eight = (launch(partial(slow_env_node, n), parallel_workers=1 + n, topology="star")[0] for n in (1, 8))
    result = f"{eight / one:.1f}x ({eight:,.0f} against {one:,.0f} steps/s)"
    return "8 collectors against 1, with an env that sleeps 5 ms a step", result, "at least 6.5x"


def many():
    one, many = (launch(partial(slow_env_node, n, 0.02), parallel_workers=1 + n, topology="star")[0] for n in (1, 32))
    result = f"{many / one:.1f}x ({many:,.0f} against {one:,.0f} steps/s)"
    return "32 collectors against 1, with an env that sleeps 20 ms a step", result, "at least 27x"


def saturated_node(collectors):
    """The same learner, fed by collectors that send one stored batch again and again."""
    from rlpipe.config import compile_config, load_config
    from rlpipe.framework.middleware import StepCollector
    from rlpipe.recipes import pipeline

    stored = []

    def resend(ctx):
        if not stored:
            collector(ctx)
            stored.append(ctx.trajectories)
        ctx.trajectories = stored[0]

    resend.role = "collector"
    cfg = compile_config(load_config("cartpole_dqn", {"env.collector_env_num": 1, "policy.random_collect_size": 0}))
    stages = list(pipeline(cfg, exchanges=True))
    collector = next(each for each in stages if isinstance(each, StepCollector))
    rate = steps_per_second([resend if each is collector else each for each in stages], collectors)
    return rate and f"{rate:,.0f} steps/s"


def limit():
    rate = launch(partial(saturated_node, 2), parallel_workers=3, topology="star")[0]
    return "The most that that learner takes, from collectors whose envs cost nothing", rate, ""


def bandwidth():
    rate = launch(image_node, parallel_workers=2, protocol="tcp")[0]
    return "Image batches of 14 MB from one collector, over loopback TCP", f"{rate:.0f} MB/s", "at least 200 MB/s"


def waiting():
    share = max(launch(waiting_node, parallel_workers=4))
    return "The busiest of 4 waiting nodes in a mesh", f"{share:.1%} of a core", "under 2%"


def start():
    command = "rlpipe train cartpole_dqn --collectors 2 --steps 2000 --set checkpoint.train_freq=1 --out start"
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", *command.split()], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and not Path("start/ckpt/last.safetensors").exists():  # written after an update
            time.sleep(0.02)
        seconds = time.perf_counter() - began
    if job.returncode:
        sys.exit(f"`{command}` failed")
    return "From `rlpipe train` to the first update of a 4-process job", f"{seconds:.1f} s", "within 15 s"


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (scaling, many, limit, bandwidth, waiting, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        rows = [measures[name]() for name in names]
    for row in ("Measure", "Result", "Target"), ("---",) * 3, *rows:
        print(f"| {' | '.join(row)} |")
