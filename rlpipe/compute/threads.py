"""CPU threads: torch's, and a second one for compiled code."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import perf_counter, sleep, thread_time

import torch

from rlpipe.utils.machine import usable_cores

_MOST_SAVED = 0.02  # seconds of gain that may be set against a stall
_REST = 30  # times a loss, so that trying again on a busy machine costs about 3%
_FIRST_CALLS, _EVERY = 3, 256  # the calls that are timed on one thread
_BUSY = 0.25  # the share of an update for which its thread has no core, from which the machine counts as busy
_LONGEST_PAUSE = 10.0  # seconds without spinning


def available_threads() -> int:
    """The most threads that this process should use: its share of the cores, or fewer if torch is set to fewer.

    Torchrun sets `OMP_NUM_THREADS` to 1 when it starts several processes, so there that value is no limit.
    """
    is_one_of_several = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    if is_one_of_several and os.environ.get("OMP_NUM_THREADS") == "1" and torch.get_num_threads() == 1:
        return usable_cores()
    return min(torch.get_num_threads(), usable_cores())


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Use `count` threads inside the block, and afterwards as many as before."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class SpinControl:
    """Stops torch's threads from spinning while other processes need the cores.

    OpenMP's threads wait for each other hundreds of times in an update. Spinning is the fastest way to wait on an idle
    machine, but on a busy one it takes the core from the very thread that is waited for. The clock may decide here,
    because the threads and their parts of the work stay the same, and so do the results.
    """

    def __init__(self) -> None:
        self._paused_until = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Time a block of arithmetic. If this thread had no core for much of it, pause spinning for a while."""
        began, cpu_before = perf_counter(), thread_time()
        yield
        ended = perf_counter()
        lost = ended - began - (thread_time() - cpu_before)
        # During a pause this thread sleeps whenever it waits, which says nothing about the machine.
        if began >= self._paused_until and lost > _BUSY * (ended - began) and torch.get_num_threads() > 1:
            seconds = min(_REST * lost, _LONGEST_PAUSE)
            self._paused_until = ended + seconds
            pause_spinning(seconds)


def pause_spinning(seconds: float) -> None:
    """For that long, make torch's waiting threads sleep almost at once. This does not block.

    GNU OpenMP reads `GOMP_SPINCOUNT` only when it is loaded. But as its manual says there, it hardly spins while it has
    more threads than CPUs. So a thread starts a team of that size, which sleeps, and ends when that thread does.
    """
    openmp = _gnu_openmp()
    if openmp is None:
        return

    def keep_idle_team() -> None:
        no_work = openmp.omp_get_thread_num
        openmp.GOMP_parallel(no_work, None, openmp.omp_get_num_procs() + 1, 0)
        sleep(seconds)

    threading.Thread(target=keep_idle_team, name="rlpipe-idle-team", daemon=True).start()


@cache
def _gnu_openmp() -> ctypes.CDLL | None:
    """A handle for the functions of torch's OpenMP, if that is GNU's. Intel's and LLVM's also have `kmp_` functions."""
    path = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    if not path.exists():
        return None
    library = ctypes.CDLL(str(path))
    return library if hasattr(library, "GOMP_parallel") and not hasattr(library, "kmp_get_blocktime") else None


class SecondCore:
    """Lends compiled code a second thread for as long as that is faster.

    Two threads that share a core with another process wait for each other many times in each call, which is far slower
    than one. The clock may decide here, because the results are the same bits either way.
    """

    def __init__(self) -> None:
        self.is_allowed = False
        self._saved = self._rests_until = 0.0

    def sharing(self, function: Callable[[bool], None]) -> Callable[[], None]:
        """`function(True)` uses two threads, and `function(False)` one."""
        calls, alone = 0, 0.0

        def run() -> None:
            nonlocal calls, alone
            began, calls = perf_counter(), calls + 1
            shares = self.is_allowed and calls > _FIRST_CALLS and bool(calls % _EVERY) and began >= self._rests_until
            function(shares)
            ended = perf_counter()
            if not shares:
                alone = min(ended - began, 1.1 * alone or ended - began)  # one slow call must not excuse many
                return
            self._saved = min(self._saved + alone - (ended - began), _MOST_SAVED)
            if self._saved < 0:
                self._saved, self._rests_until = 0.0, ended - _REST * self._saved

        return run
