"""Child processes that stop when their parent asks, or is gone, even by SIGKILL.

The parent holds a pipe to the child's stdin. Windows has no signal that another process can catch, so there the
parent sends a signal's number through that pipe.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from rlpipe.utils import signals

ORPHAN_SECONDS = 5.0
"""Seconds that an orphaned process has to save a snapshot before it exits."""


def start_child(
    command: list[str], env: Mapping[str, str], output: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """Start a program that calls `follow_parent`, in a process group that a terminal's Ctrl-C does not reach."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
        creationflags=flags,
    )


def signal_child(process: "subprocess.Popen[bytes]", number: int = signal.SIGTERM) -> None:
    """Ask a child to stop, with a signal that it can handle."""
    if sys.platform != "win32":
        process.send_signal(number)
    elif process.stdin and process.poll() is None:
        with suppress(OSError):  # it has just exited
            os.write(process.stdin.fileno(), bytes([number]))


def kill_child(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child and wait for it. On POSIX, its whole process group is killed."""
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def follow_parent() -> None:
    """In the child, turn the parent's requests and its death into signals."""
    signals.supervised = True
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    threading.Thread(target=_watch, args=[lifeline], daemon=True).start()


def _watch(lifeline: int) -> None:
    while request := os.read(lifeline, 1):
        _signal_self(request[0])
    _signal_self(signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    os._exit(128 + signal.SIGTERM)


def _signal_self(number: int) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)  # `os.kill` would end the process without calling its handler
    else:
        os.kill(os.getpid(), number)  # `raise_signal` would not interrupt a system call of the main thread


def _stop(number: int, _: object) -> None:
    raise signals.Stopped(number)
