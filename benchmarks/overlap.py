"""What `async_mode` gains on an env that sleeps for as long as the updates take."""

import logging
import tempfile
import time
from functools import partial
from statistics import median

from gymnasium.envs.classic_control import CartPoleEnv

import rlpipe
from rlpipe.framework import current_task

ROLLOUT, WARM_UP, TIMED = 128, 4, 8
SETTINGS = {
    "env.stop_value": None,
    "env.kwargs.max_episode_steps": 500,
    "policy.eval.evaluator.eval_freq": 0,
    "policy.model.encoder_hidden_size_list": [256, 256],
    "policy.collect.n_sample": ROLLOUT,  # few and long sleeps, since the system overshoots a short one
    "policy.learn.epoch_per_collect": 250,
    "policy.compile": True,
}


class Sleepy(CartPoleEnv):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        return super().step(action)


def iteration_seconds(sleep: float, async_mode: bool) -> tuple[float, dict[str, float]]:
    """The time of a steady iteration, and each middleware's part of it."""
    marks = []

    def stopwatch(ctx):
        marks.append((time.perf_counter(), {stage.name: stage.seconds for stage in current_task().active()}))

    with tempfile.TemporaryDirectory() as out:
        options = {"steps": ROLLOUT * (WARM_UP + TIMED + 1), "out": out, "middleware": [stopwatch]}
        rlpipe.train(
            "cartpole_ppo", env=partial(Sleepy, sleep), overrides=SETTINGS | {"async_mode": async_mode}, **options
        )
    (began, before), (ended, after) = marks[WARM_UP], marks[-1]
    return (ended - began) / TIMED, {name: (after[name] - before[name]) / TIMED for name in after}


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    sleep = iteration_seconds(0, False)[1]["multistep_trainer"] / ROLLOUT
    ratios = []
    for _ in range(3):
        (serial, parts), (overlapped, _) = (iteration_seconds(sleep, mode) for mode in (False, True))
        ratios.append(serial / overlapped)
        print(
            f"collecting {parts['StepCollector']:.2f} s, learning {parts['multistep_trainer']:.2f} s: {ratios[-1]:.2f}x"
        )
    print(f"async_mode gives {median(ratios):.2f} times the steps per second")
