"""Building C++ into a shared library, which is cached on disk."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from rlpipe.compute.capture.recording import Untraceable

log = logging.getLogger(__name__)

# No -ffast-math: it would lose the NaN that tells of a broken run.
_FLAGS = "-x c++ -std=c++17 -O2 -march=native -fopenmp-simd -fno-math-errno -fno-trapping-math -fPIC -w".split()  # noqa: SIM905
_BUILD_SECONDS = 300


class Library:
    """A build that starts at once and runs in the background. It is abandoned if nothing waits for it."""

    def __init__(self, source: str) -> None:
        compiler = tuple(shlex.split(os.environ.get("CXX", ""))) or (shutil.which("c++") or "c++",)
        key = hashlib.sha256(f"{_target(compiler)}{_FLAGS}{source}".encode()).hexdigest()[:32]
        self._process: subprocess.Popen[str] | None = None
        with _caching():
            self._path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rlpipe" / f"{key}.so"
            if _is_whole(self._path):
                return
            _announce(self._path.parent)
            self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._scratch = Path(tempfile.mkdtemp(dir=self._path.parent))  # other ranks may be building it too
            (self._scratch / "source").write_text(source, encoding="utf-8")
        files = [str(self._scratch / "source"), "-o", str(self._scratch / "built")]
        self._process = _start([*compiler, *_FLAGS, "-shared", *files, "-lm"], TMPDIR=str(self._scratch))
        self._clean_up = weakref.finalize(self, _abandon, self._process, self._scratch)

    def load(self) -> ctypes.CDLL:
        """Wait for the build, and load it."""
        with _caching():
            if self._process:
                try:
                    _output(self._process)
                    built = self._scratch / "built"
                    built.write_bytes((code := built.read_bytes()) + hashlib.sha256(code).digest())
                    built.replace(self._path)
                finally:
                    self._process = None
                    self._clean_up()
            return ctypes.CDLL(str(self._path))


@contextmanager
def _caching() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise Untraceable(f"the build cannot be cached or loaded ({error}); set XDG_CACHE_HOME elsewhere") from None


@cache
def _announce(folder: Path) -> None:
    log.info("Compiling; builds are kept in %s for later runs", folder)


def _is_whole(path: Path) -> bool:
    """Whether a cached library matches its trailing checksum. Loading a damaged one would crash the process."""
    data = path.read_bytes() if path.is_file() else b""
    return hashlib.sha256(data[:-32]).digest() == data[-32:]


@cache
def _target(compiler: tuple[str, ...]) -> str:
    """The compiler's version and this CPU's features: a home folder may be shared by unlike machines."""
    return _output(_start([*compiler, *_FLAGS, "-dM", "-E", "-"]))


def _start(command: list[str], **variables: str) -> "subprocess.Popen[str]":
    """Start the compiler in its own session, so that Ctrl-C stops the run without killing the build."""
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | variables,
            start_new_session=True,
        )
    except OSError as error:
        raise Untraceable(f"there is no working C++ compiler ({error}); install g++, or name one in CXX") from None


def _output(process: "subprocess.Popen[str]") -> str:
    try:
        output = process.communicate(timeout=_BUILD_SECONDS)[0]
    except subprocess.TimeoutExpired as error:
        _abandon(process)
        raise Untraceable(f"there is no working C++ compiler ({error}); install g++, or name one in CXX") from None
    if process.returncode:
        assert isinstance(process.args, list)
        raise Untraceable(f"the C++ compiler {process.args[0]} failed; name another in CXX. {output[-500:]}")
    return output


def _abandon(process: "subprocess.Popen[str]", scratch: Path | None = None) -> None:
    with process, suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
