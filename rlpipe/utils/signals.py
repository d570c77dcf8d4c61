"""Graceful shutdown on Ctrl-C or SIGTERM. A second signal stops at once."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SIGNALS = signal.SIGINT, signal.SIGTERM
_ECHO_SECONDS = 1.0  # `timeout` signals a process and then its group, and a wrapper script may forward a signal
_listening: list["StopRequest"] = []

supervised = "TORCHELASTIC_RUN_ID" in os.environ
"""Whether a launcher forwards signals to this process, and kills it when a stop takes too long.

Slurm and Kubernetes signal every process of a job, so such a process gets one request twice, at any interval.
"""


def describe_exit(status: int) -> str:
    """How a child process ended, from its return code."""
    if status >= 0:
        return f"exited with status {status}"
    if -status in set(signal.Signals):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"


class Stopped(SystemExit):
    """Raised after a graceful shutdown on a signal. If uncaught, it exits with 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def seconds_since_stop_request() -> float:
    """How long ago a signal asked this process to stop, or 0 if none has. It is for code that has no `StopRequest`."""
    return max((time.monotonic() - each.came_at for each in _listening if each.signal), default=0.0)


class StopRequest:
    """Records Ctrl-C or SIGTERM, for a loop to poll."""

    def __init__(self) -> None:
        self.signal = 0
        """The first signal's number, once one has come."""
        self.came_at = 0.0

    def abandon_wait(self) -> None:
        """Raise `Stopped` if a signal has come. Call this in a wait that may never end."""
        if self.signal:
            raise Stopped(self.signal)

    @contextmanager
    def listening(self, notice: str) -> Iterator[None]:
        """Handle signals inside the block, and print `notice` at the first. Off the main thread this does nothing."""

        def handle(number: int, _: object) -> None:
            if self.signal:
                echoes = number == signal.SIGTERM and time.monotonic() - self.came_at < _ECHO_SECONDS
                if supervised or echoes:
                    return
                raise KeyboardInterrupt if number == signal.SIGINT else Stopped(number)
            self.signal, self.came_at = number, time.monotonic()
            if notice and sys.__stderr__:  # if it was closed at the start, descriptor 2 may be any file
                with suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
                    os.write(2, f"\n{notice}\n".encode())  # logging takes locks that the interrupted code may hold

        on_main_thread = threading.current_thread() is threading.main_thread()
        wanted = [each for each in _SIGNALS if on_main_thread and signal.getsignal(each) is not None]
        before = {each: signal.signal(each, handle) for each in wanted}
        _listening.append(self)
        try:
            yield
        finally:
            _listening.remove(self)
            for each, handler in before.items():
                signal.signal(each, handler)
