"""The manager's handle on one env worker process: start it, send it requests, and stop it."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rlpipe.envs.managers.channel import Channel, anonymous_memory
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.signals import describe_exit

_TICK = 0.1  # seconds between polls of a worker that has not replied


class WorkerLost(RunError):
    """A worker process has died or hung."""


class WorkerProcess:
    """Starts a fresh interpreter for the envs `indices`. Forking is not safe beside NNG, CUDA or threads."""

    def __init__(self, indices: range) -> None:
        ours, theirs = socket.socketpair()
        memory = anonymous_memory()
        lifeline, self._lifeline = os.pipe()
        self._channel = Channel(ours.detach(), memory)
        self._channel.busy_env = indices[0]
        self._answers = select.poll()
        self._answers.register(self._channel.connection, select.POLLIN)
        descriptors = theirs.fileno(), memory, lifeline
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rlpipe.envs.managers.worker", *map(str, descriptors)],
                env={"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # so that the terminal's Ctrl-C does not reach the worker
            )
        os.close(lifeline)
        self._owner = os.getpid()

    def request(self, method: str, *arguments: Any) -> None:
        with suppress(ConnectionError):  # the worker has died, which `reply` reports
            try:
                self._channel.send((method, arguments), method == "step")
            except (pickle.PicklingError, TypeError) as error:
                raise UsageError(f"That value cannot be sent to an env's worker process: {error}") from None

    def reply(self, timeout: float | None, setting: str) -> Any:
        """Wait for the reply, with a timeout of `timeout` seconds per env. `setting` names its config key in errors."""
        # Ticks are counted, not the clock, so that time spent suspended does not look like a hang.
        busy, ticks = self._channel.busy_env, 0
        while not self._answers.poll(_TICK * 1000):
            if self._process.poll() is not None:  # a child of the env may be holding the socket open
                raise self._death()
            ticks = ticks + 1 if busy == self._channel.busy_env else 0
            busy = self._channel.busy_env
            if timeout is not None and ticks * _TICK >= timeout:
                raise WorkerLost(
                    f"Env {busy} hung: it has not answered for {timeout:g} s. "
                    f"If it is only slow, increase the timeout env.manager.{setting}."
                )
        try:
            error, result = self._channel.receive()
        except (EOFError, OSError):
            raise self._death() from None
        if error:
            raise error(result)
        return result

    def hang_up(self) -> None:
        """Close the connection, so that the worker closes its envs and exits after its current request."""
        self._channel.connection.close()

    def end(self, grace: float) -> None:
        """Give the worker `grace` seconds to exit, then kill it and any process that its envs started."""
        if os.getpid() != self._owner:  # a forked child of the manager must not stop its parent's workers
            return
        try:
            self.hang_up()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._channel.close()
            os.close(self._lifeline)

    def _death(self) -> WorkerLost:
        try:
            how = describe_exit(self._process.wait(5))
        except subprocess.TimeoutExpired:
            how = "closed its connection"
        return WorkerLost(
            f"Env {self._channel.busy_env} stopped: its worker process {how}. "
            "Look above for what it printed, or set env.manager.type to base to debug it in this process."
        )


def end_all(workers: Collection[WorkerProcess], grace: float) -> None:
    deadline = time.monotonic() + grace
    for worker in workers:
        worker.hang_up()
    for worker in workers:
        worker.end(max(0, deadline - time.monotonic()))
