"""Writing a file so that a reader, or a crash, sees the old content or the new and never a part."""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_LOCKED_SECONDS = 10.0


def when_unlocked(operation: Callable[[], T]) -> T:
    """Call a file operation. It is retried on Windows, where reading a file and replacing it exclude each other."""
    deadline = time.monotonic() + _LOCKED_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return operation()
        time.sleep(0.02)
    return operation()


def write_atomically(path: Path, *parts: bytes | memoryview, private: bool = False) -> None:
    """Write `parts` under a temporary name, sync them to disk, and rename. A `private` file has mode 0600."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.unlink(missing_ok=True)  # one that was left there may be a link, or have another mode
        temporary.touch(0o600 if private else 0o666)
        with temporary.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        when_unlocked(lambda: temporary.replace(path))
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync_folder(path: Path) -> None:
    """Make the renames in a folder survive a power cut, where the system allows it."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def user_folder() -> Path:
    """The folder of this user's keys."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "rlpipe"


def create_key(path: Path) -> None:
    """Link a finished file with a random key into place, so that of several processes one wins and none reads half."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):  # its mode is 0600
        file.write(secrets.token_hex(32) + "\n")
        file.flush()
        os.link(file.name, path)
