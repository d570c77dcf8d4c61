"""What the exchange's tests run in their workers."""

import logging
import os
import time
from pathlib import Path

import gymnasium
import numpy as np

from rlpipe.data import Batch
from rlpipe.framework import Uses, task
from rlpipe.framework.middleware import ContextExchanger
from tests.framework.router.helpers import until
from tests.kit import build
from tests.toys import Counter

BATCH = 4


class Gated(Counter):
    """Takes no step until the file `go` exists, so that no collector can finish a job before the others join."""

    def step(self, action):
        until(Path("go").exists, 200)
        return super().step(action)


gymnasium.register("Gated-v0", Gated)


def numbered():
    """Collectors number their batches. Both sides list them, in `made` and `consumed`, until `end` exists."""

    def note(name, batch):
        with Path(name).open("a") as file:
            file.write(f"{batch.stream[0, 0]} {batch.number[0, 0]}\n")

    def collect(ctx):
        fields = {"stream": os.getpid(), "number": ctx.total_step, "reward": 0.0}
        ctx.trajectories = Batch({name: np.full((BATCH, 1), value) for name, value in fields.items()})
        ctx.trajectories.obs = np.zeros((BATCH, 1, 10_000), np.uint8)
        note("made", ctx.trajectories)

    def learn_slowly(ctx):
        note("consumed", ctx.trajectories)
        time.sleep(0.01)
        task.finish = Path("end").exists()

    learn_slowly.uses = Uses(cfg=build(overrides={"exp_name": "run"})[0])
    with task.start():
        task.add_role("collector" if task.router.node_id else "learner")
        logging.getLogger("rlpipe.tests").info("pid %d", os.getpid())
        task.use(ContextExchanger())
        task.use(collect if task.router.node_id else learn_slowly)
        task.run()
