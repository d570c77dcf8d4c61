"""An env that fails to order. It leaves notes in the current folder, where a test can read them."""

import ctypes
import os
import signal
import subprocess
from pathlib import Path

from tests.toys import Counter


class Faulty(Counter):
    """Episodes of 10 steps, with `fault` at the seventh; if `once`, only the first time in any process."""

    def __init__(self, fault=None, once=False):
        super().__init__(10)
        self.fault = None if once and Path("failed").exists() else fault
        Path(f"pid.{os.getpid()}").touch()

    def step(self, action):
        if self.fault and self.count == 6:
            if self.fault == "hang":
                Path(f"pid.{subprocess.Popen(['sleep', '200']).pid}").touch()  # as a simulator's server
            Path("failed").touch()
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                ctypes.PyDLL(None).sleep(200)  # holding the GIL
            raise ValueError("the simulation diverged")
        return super().step(action)

    def close(self):
        with Path("closed").open("a") as file:
            file.write("x")
