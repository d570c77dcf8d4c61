"""Turn an env's `sys.exit` or hang, in this process, into an error that names the env."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rlpipe.utils.errors import RunError
from rlpipe.utils.signals import Stopped


class _Expired(BaseException):
    """Raised on a timeout. It is not an `Exception`, which an env's retry loop would catch."""


def exit_error(who: str, request: SystemExit) -> BaseException:
    """The exception to raise in place of a `SystemExit` that came out of an env."""
    if isinstance(request, Stopped):  # our own answer to a second signal
        return request
    return RunError(f"{who} called sys.exit({request.code!r}); have it end the episode, or raise an exception")


@contextmanager
def no_exit(who: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as request:
        raise exit_error(who, request) from request


@contextmanager
def time_limit(
    who: str, seconds: float | None, fix: str = "increase the timeout env.manager.reset_timeout"
) -> Iterator[None]:
    """Interrupt the block with SIGALRM after `seconds`. Only the main thread on Linux and macOS can do that."""
    if seconds is None or not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def expire(*_: object) -> None:
        raise _Expired

    handler = signal.signal(signal.SIGALRM, expire)
    timer = signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))  # the system refuses much more
    try:
        yield
    except _Expired as expired:
        raise RunError(f"{who} hung: it has not answered for {seconds:g} s. If it is only slow, {fix}.") from expired
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
