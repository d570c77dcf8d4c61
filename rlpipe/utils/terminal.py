"""Write to stderr, which may be closed or have lost its reader, and keep escape codes away from a terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, except newlines and tabs."""
    return text.translate(_ESCAPES)


def print_path(path: os.PathLike[str]) -> None:
    """Print a path to stdout: escaped for a terminal, and exact for a program that reads it."""
    print(printable(str(path)) if sys.stdout and sys.stdout.isatty() else path)


def write_stderr(text: str) -> None:
    """Write and flush `text`, if anything reads it. With no text, it flushes what others have written."""
    if stderr_is_open():
        with surviving_stderr():
            sys.stderr.write(printable(text))  # not cached: the progress bar replaces sys.stderr
            sys.stderr.flush()


def stderr_is_open() -> bool:
    return sys.stderr is not None and not getattr(sys.stderr, "closed", False)


@contextmanager
def surviving_stderr() -> Iterator[None]:
    """Once a write fails, discard all output to stderr. Else Python's last flush would make the exit status 120."""
    try:
        yield
    except OSError:
        with suppress(OSError), open(os.devnull, "w") as null:  # noqa: PTH123
            os.dup2(null.fileno(), sys.stderr.fileno())


def fill_closed_streams() -> None:
    """Put the null device in place of each closed standard stream.

    Else a run's file could get descriptor 2, and with it whatever a C library writes to stderr.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            write_stderr(f"{prefix}{self.format(record)}\n")
        except Exception:
            self.handleError(record)
