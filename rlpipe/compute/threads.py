"""CPU threads: torch's, and a second one for compiled code."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from rlpipe.utils.machine import usable_cores

_MOST_SAVED = 0.02  # seconds of gain that may be set against a stall
_REST = 30  # times a loss, so that trying again on a busy machine costs about 3%
_FIRST_CALLS, _EVERY = 3, 256  # the calls that are timed on one thread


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
