"""Envs that break conventions. Workers import this module, so it must not import torch."""

import ctypes
import random
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from rlpipe.utils.signals import Stopped
from tests.toys import Counter


class Liar(Counter):
    """Observes `good`, but `bad` as the `at`th observation after its seeded reset. Episodes last 100 steps."""

    def __init__(self, space, good, bad=None, at=None, **more):
        super().__init__(**{"length": 100, **more})
        self.observation_space, self.good, self.bad, self.at = space, good, bad, at

    def reset(self, *, seed=None, options=None):
        self.seen = -1 if seed is not None else self.seen
        return super().reset(seed=seed)

    def observe(self):
        self.seen += 1
        return self.bad if self.seen == self.at else self.good


class Global(Counter):
    """Draws from the global generators: when it is made, and for each observation."""

    observation_space = spaces.Box(0, 1, (3,))

    def __init__(self):
        super().__init__()
        self.layout = np.random.rand()

    def observe(self):
        return np.float32([self.layout, np.random.rand(), random.random()])

    def step(self, action):
        return super().step(action)[0], np.random.rand(), False, self.count >= self.length, {}


class SometimesGlobal(Counter):
    def observe(self):
        return np.float32([np.random.rand() if self.count == 2 else 0])


class Signed(Counter):
    """Takes seeds below 2**31 only. If `fails`, the first one to reach its second step raises."""

    def __init__(self, fails=False):
        super().__init__()
        self.fails = fails

    def reset(self, *, seed=None, options=None):
        np.int32(seed or 0)
        return super().reset(seed=seed)

    def step(self, action):
        if self.fails and not Path("failed").exists():
            Path("failed").touch()
            raise ValueError
        return super().step(action)


def deadlock():
    """Wait for a mutex in C while holding the GIL, where no signal handler can run."""
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def stop():
    raise Stopped(signal.SIGTERM)


FAULTS = {"exit": partial(sys.exit, 0), "hang": lambda: threading.Event().wait(), "deadlock": deadlock, "stop": stop}


class Quitter(Counter):
    def __init__(self, where, fault="exit"):
        super().__init__()
        self.where, self.fault = where, fault
        self.reach("make")

    def reach(self, place):
        if place == self.where:
            FAULTS[self.fault]()

    def reset(self, *, seed=None, options=None):
        self.reach("reset")
        return super().reset(seed=seed)

    def step(self, action):
        self.reach("step")
        return super().step(action)

    def close(self):
        self.reach("close")


def normalized(updates=True):
    env = wrappers.NormalizeObservation(Counter())
    env.update_running_mean = updates
    return wrappers.TimeLimit(env, 5)


gymnasium.register("Global-v0", Global)
gymnasium.register("Signed-v0", Signed)
gymnasium.register("Quitter-v0", Quitter)
