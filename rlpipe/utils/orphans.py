"""A child process that stops when its parent is gone, even by SIGKILL. The parent holds a pipe to its stdin."""

import os
import signal
import threading
import time

from rlpipe.utils import signals

ORPHAN_SECONDS = 5.0
"""Seconds that an orphaned process has to save a snapshot before it exits."""


def follow_parent() -> None:
    signals.supervised = True
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    threading.Thread(target=_watch, args=[lifeline], daemon=True).start()


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    os._exit(128 + signal.SIGTERM)


def _stop(number: int, _: object) -> None:
    raise signals.Stopped(number)
