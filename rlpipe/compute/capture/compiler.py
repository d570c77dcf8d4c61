"""Building C++ into a shared library, which is cached on disk."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

from rlpipe.compute.capture.recording import Untraceable
from rlpipe.utils.errors import RunError
from rlpipe.utils.signals import seconds_since_stop_request

log = logging.getLogger(__name__)

# No -ffast-math: it would lose the NaN that tells of a broken run.
_FLAGS = "-x c++ -std=c++17 -O2 -march=native -fopenmp-simd -fno-math-errno -fno-trapping-math -fPIC -w".split()  # noqa: SIM905
_BUILD_SECONDS = 300
_NOTICE_SECONDS = 10  # between log lines while the compiler is waited for
_GRACE_SECONDS = 12  # that a build may go on after a signal; Slurm and Kubernetes kill after 30
_POLL_SECONDS = 0.2


class NoCompiler(Untraceable):
    """This machine has no working C++ compiler."""


class StoppedWaiting(Exception):
    """The run was asked to stop, and the compiler did not finish in time."""


class Library:
    """A build that starts at once and runs in the background. It is abandoned if nothing waits for it.

    Compiled code rounds differently from torch. So a fault of the cache or of one build must not decide whether it is
    used: the build is made again in a temporary folder, and a second failure is an error.
    """

    def __init__(self, source: str) -> None:
        if sys.platform == "win32":  # even with MinGW's c++, since the build and its loading assume POSIX
            raise NoCompiler("compiling needs Linux or macOS")
        self._source = source
        self._compiler = tuple(shlex.split(os.environ.get("CXX", ""))) or (shutil.which("c++") or "c++",)
        key = hashlib.sha256(f"{_target(self._compiler)}{_FLAGS}{source}".encode()).hexdigest()[:32]
        self._process: subprocess.Popen[str] | None = None
        self._path: Path | None = None
        try:
            self._path = _cache_folder() / f"{key}.so"
            if not _is_whole(self._path):
                _announce(self._path.parent)
                self._begin(self._path.parent)
        except (OSError, RuntimeError) as error:
            _note_no_cache(getattr(error, "strerror", None) or str(error))
            self._path = None
            with suppress(OSError):  # `load` tries again
                self._begin(None)

    def load(self) -> ctypes.CDLL:
        """Wait for the build, and load it."""
        try:
            return self._finish()
        except OSError as error:
            log.info("Compiling again, in a temporary folder, because %s", error)
        try:
            self._path = None
            self._begin(None)
            return self._finish()
        except OSError as error:
            raise RunError(
                "Compiling failed twice. Name another compiler in CXX or another folder in TMPDIR, "
                f"or set policy.compile to false. The cause: {error}"
            ) from None

    def _begin(self, folder: Path | None) -> None:
        scratch = Path(tempfile.mkdtemp(dir=folder))  # other ranks may be building it too
        try:
            (scratch / "source").write_text(self._source, encoding="utf-8")
            files = [str(scratch / "source"), "-o", str(scratch / "built")]
            self._process = _start([*self._compiler, *_FLAGS, "-shared", *files, "-lm"], TMPDIR=str(scratch))
        except OSError:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._built, self._clean_up = scratch / "built", weakref.finalize(self, _abandon, self._process, scratch)

    def _finish(self) -> ctypes.CDLL:
        if self._process is None:
            if self._path is None:
                raise OSError("the compiler could not be started")
            return ctypes.CDLL(str(self._path))
        try:
            _output(self._process)
            if self._path:
                self._built.write_bytes((code := self._built.read_bytes()) + hashlib.sha256(code).digest())
                self._built.chmod(0o700)
                self._built.replace(self._path)
            return ctypes.CDLL(str(self._path or self._built))
        finally:
            self._process = None
            self._clean_up()


def _cache_folder() -> Path:
    """The folder of builds. Whoever can write to it could run code in this process, so only this user may."""
    folder = (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlpipe").resolve()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not _is_private(folder):
        raise PermissionError(f"others can write to {folder}")
    for parent in folder.parents:
        if parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise PermissionError(f"others can write to {parent}")
    return folder


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _note_no_cache(reason: str) -> None:
    log.warning("The compile cache is not used (%s), so each run builds anew; set XDG_CACHE_HOME elsewhere", reason)


@cache
def _announce(folder: Path) -> None:
    log.info("Compiling; builds are kept in %s for later runs", folder)


def _is_whole(path: Path) -> bool:
    """Whether a cached library matches its trailing checksum. Loading a damaged one would crash the process."""
    data = path.read_bytes() if path.is_file() and _is_private(path) else b""
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


@cache
def _target(compiler: tuple[str, ...]) -> str:
    """The compiler's version and this CPU's features: a home folder may be shared by unlike machines."""
    command = [*compiler, *_FLAGS, "-dM", "-E", "-"]
    with suppress(OSError):  # one failure may be a passing one
        return _output(_start(command))
    try:
        return _output(_start(command))
    except OSError as error:
        raise NoCompiler(f"there is no working C++ compiler ({error}); install g++, or name one in CXX") from None


def _start(command: list[str], **variables: str) -> "subprocess.Popen[str]":
    """Start the compiler in its own session, so that Ctrl-C stops the run without killing the build."""
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables,
        start_new_session=True,
    )


def _output(process: "subprocess.Popen[str]") -> str:
    """Wait for the compiler, with a log line now and then, and return what it printed."""
    assert isinstance(process.args, list)
    name, began, notices = process.args[0], time.monotonic(), 0
    while True:
        with suppress(subprocess.TimeoutExpired):
            output = process.communicate(timeout=_POLL_SECONDS)[0]
            break
        waited = time.monotonic() - began
        if seconds_since_stop_request() > _GRACE_SECONDS:
            _abandon(process)
            log.warning("%s has not finished, so this last iteration runs uncompiled, and rounds differently", name)
            raise StoppedWaiting
        if waited > _BUILD_SECONDS:
            _abandon(process)
            raise RunError(
                f"{name} has not finished in {waited:.0f} s; name another in CXX, or set policy.compile to false"
            )
        if waited > _NOTICE_SECONDS * (notices + 1):
            notices += 1
            log.info("Waiting for the C++ compiler %s, for %.0f s so far", name, waited)
    if process.returncode:
        raise OSError(f"{name} failed with status {process.returncode}. {output[-500:]}".strip())
    return output


def _abandon(process: "subprocess.Popen[str]", scratch: Path | None = None) -> None:
    with process, suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
