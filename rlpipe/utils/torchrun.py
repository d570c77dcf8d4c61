"""Being one of the processes that torchrun has started."""

import itertools
import os
import threading
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from rlpipe.utils.distributed import in_group, pulse
from rlpipe.utils.errors import UsageError

_stores_opened = itertools.count()


def launched_processes() -> int:
    """How many processes the job has according to torchrun's variables; 1 without them."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def open_store() -> Store:
    """The job's key-value store, under a prefix that no earlier use or restart has written to."""
    try:
        store, _, _ = next(rendezvous("env://"))
    except ValueError as error:
        raise UsageError(f"RANK and WORLD_SIZE are set, but not the rest; start this with torchrun ({error})") from None
    return PrefixStore(f"rlpipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_stores_opened)}", store)


class DistContext:
    """Joins the ranks that torchrun has started, over NCCL where there is CUDA and over gloo elsewhere.

    Without torchrun it is a world of one. Ranks wait for one that is collecting or evaluating however long
    that takes. When no rank has made progress for `timeout` seconds, the job ends and says which was awaited.
    """

    def __init__(self, timeout: float = 600.0) -> None:
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout}, but it should be a positive number of seconds")
        self._timeout = timeout
        self._watchdog: threading.Thread | None = None

    def __enter__(self) -> Self:
        if (size := launched_processes()) == 1 or in_group():
            return self
        rank, local_rank = int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", 0))
        cuda = torch.cuda.is_available() and dist.is_nccl_available()
        if cuda and local_rank < torch.cuda.device_count():  # the rest can still learn on CPUs
            torch.cuda.set_device(local_rank)
        store = open_store()
        # Torch's own timeout cannot tell a long evaluation from a hang, so the watchdog stands in for it.
        backend, never = "cpu:gloo,cuda:nccl" if cuda else "gloo", timedelta(days=20)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=never)
        self._done = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, args=[store, rank, size], daemon=True)
        self._watchdog.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._watchdog:
            self._done.set()
            self._watchdog.join()
            self._watchdog = None
            if not (failure and torch.cuda.is_initialized()):  # NCCL would wait for a collective that never comes
                dist.destroy_process_group()

    def _watch(self, store: Store, rank: int, size: int) -> None:
        interval = min(5.0, self._timeout / 5)
        beats, still = -1, 0.0  # counting intervals, not the clock, forgives a job that was suspended as a whole
        seen = [0] * size
        while not self._done.wait(interval):
            try:
                if pulse.beats != beats:
                    store.add(f"progress/{rank}", 1)
                beats = pulse.beats
                now = [store.add(f"progress/{each}", 0) for each in range(size)]
                still, seen = still + interval if now == seen else 0.0, now
                if pulse.waiting:
                    store.set(f"waiting/{rank}", str(now))
                if still >= self._timeout and pulse.waiting:
                    absent = [each for each in range(size) if not _waits(store, each, str(now))]
                    _abort(rank, absent, self._timeout)
            except RuntimeError:  # the store has gone with its host, which the next collective reports
                return


DDPContext = DistContext


def _waits(store: Store, rank: int, progress: str) -> bool:
    return bool(store.check([f"waiting/{rank}"])) and store.get(f"waiting/{rank}").decode() == progress


def _abort(rank: int, absent: list[int], timeout: float) -> None:
    """The main thread is inside a collective, where no exception can reach it."""
    cause = f"rank {', '.join(map(str, absent))} is stuck" if absent else "the ranks run different pipelines"
    message = (
        f"error: Rank {rank} has waited {timeout:g} s with no progress anywhere: {cause}. "
        "If a middleware really takes that long, raise rank_timeout, or DistContext's timeout.\n"
    )
    os.write(2, message.encode())
    os._exit(1)
