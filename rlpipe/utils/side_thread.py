"""A thread that works beside the training loop."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue

from rlpipe.utils.errors import RunError


class _WatchedEvent(threading.Event):
    """An event that shows whether a thread is waiting for it."""

    def __init__(self) -> None:
        super().__init__()
        self.awaited = threading.Event()

    def wait(self, timeout: float | None = None) -> bool:
        self.awaited.set()
        try:
            return super().wait(timeout)
        finally:
            self.awaited.clear()


class SideThread(threading.Thread):
    """Runs one job at a time for the thread that made it. It lasts a whole run, since some simulators need one thread.

    Collectives skip it, because all DDP ranks must run those in the same order. A hung job does not keep Python alive.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.owner = threading.current_thread()
        self.idle = _WatchedEvent()
        self.idle.set()
        self.is_cancelled = False
        """Set this to make the present job fail at its next `raise_if_cancelled`."""
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._error: BaseException | None = None
        self.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._error, self.is_cancelled = None, False
        self.idle.clear()
        self._jobs.put(partial(copy_context().run, job))

    def wait(self) -> None:
        """Wait for the job, and raise what it raised."""
        self.idle.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._jobs.put(None)

    def run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except BaseException as error:
                self._error = error
            finally:
                self.idle.set()


def on_side_thread() -> bool:
    return isinstance(threading.current_thread(), SideThread)


def raise_if_cancelled() -> None:
    thread = threading.current_thread()
    if isinstance(thread, SideThread) and thread.is_cancelled:
        raise RunError("The training loop has failed")


def wait_for_owner() -> None:
    """On a side thread, wait until its owner is waiting for this job. The rest of the job then runs alone."""
    thread = threading.current_thread()
    if isinstance(thread, SideThread):
        thread.idle.awaited.wait()


def wait_for_side_threads() -> None:
    """Wait until the side threads that this thread made are idle."""
    for thread in threading.enumerate():
        if isinstance(thread, SideThread) and thread.owner is threading.current_thread():
            thread.idle.wait()
