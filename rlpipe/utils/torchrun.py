"""Data-parallel (DDP) training under torchrun: the process group, and a watchdog for hung ranks."""

import itertools
import os
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from rlpipe.utils.command import launched_processes, launched_rank
from rlpipe.utils.distributed import get_rank, get_world_size, heartbeat, in_group
from rlpipe.utils.errors import RunError, UsageError

_POLL_SECONDS = 0.01
_meetings, _groups_watched = itertools.count(), itertools.count()


def open_store(timeout: float = 600.0) -> Store:
    """The job's key-value store, under a prefix that no earlier use or restart has written to."""
    try:
        store, rank, size = next(rendezvous("env://"))
    except ValueError as error:
        raise UsageError(f"RANK and WORLD_SIZE are set, but not the rest; start this with torchrun ({error})") from None
    meeting = PrefixStore(f"rlpipe/meeting/{next(_meetings)}", store)  # a fast rank may be one meeting ahead
    return PrefixStore(f"rlpipe/{_agree_on_a_name(meeting, rank, size, timeout)}", store)


def _agree_on_a_name(store: Store, rank: int, size: int, timeout: float) -> str:
    """A new name from rank 0. Each machine's torchrun counts its own restarts, so that count would not do.

    The store may hold the keys of earlier attempts, so each rank asks under a new token, and confirms the answer.
    """
    token, deadline = secrets.token_hex(8), time.monotonic() + timeout
    if rank:
        store.set(f"asks/{rank}", token)
    awaited = [0] if rank else list(range(1, size))
    while awaited:
        if time.monotonic() > deadline:
            raise RunError(
                f"The ranks have not met within {timeout:g} s: rank {', '.join(map(str, awaited))} is stuck, or has "
                "not started. If starting really takes that long, raise rank_timeout, or DistContext's timeout"
            )
        if rank and store.check([f"answers/{token}"]):
            name = store.get(f"answers/{token}").decode()
            store.set(f"{name}/confirms/{rank}", "")
            return name
        for other in () if rank else awaited:
            if store.check([f"asks/{other}"]):
                store.set(f"answers/{store.get(f'asks/{other}').decode()}", token)
        awaited = [other for other in awaited if rank or not store.check([f"{token}/confirms/{other}"])]
        time.sleep(_POLL_SECONDS * bool(awaited))
    return token


@contextmanager
def watching_ranks(timeout: float) -> Iterator[None]:
    """Give the ranks of a group that the program has opened itself the watchdog that `DistContext` has."""
    if get_world_size() == 1 or _Watchdog.running:
        yield
        return
    store = PrefixStore(f"rlpipe/{next(_groups_watched)}", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
    watchdog = _Watchdog(store, get_rank(), get_world_size(), timeout)
    try:
        yield
    finally:
        watchdog.stop()


class DistContext:
    """A context manager that sets up the DDP process group under torchrun, with NCCL on CUDA and gloo elsewhere.

    Without torchrun, the world size is 1. Ranks wait for one that is collecting or evaluating however long that
    takes. When no rank has made progress for `timeout` seconds, the job ends and reports which is stuck, and where.
    """

    def __init__(self, timeout: float = 600.0) -> None:
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout}, but it should be a positive number of seconds")
        self._timeout = timeout
        self._watchdog: _Watchdog | None = None
        self._own_group = ExitStack()

    def __enter__(self) -> Self:
        if (size := launched_processes()) == 1 or in_group():
            self._own_group.enter_context(watching_ranks(self._timeout))
            return self
        rank, local_rank = launched_rank(), int(os.environ.get("LOCAL_RANK", 0))
        cuda = torch.cuda.is_available() and dist.is_nccl_available()
        if cuda and local_rank < torch.cuda.device_count():  # the rest can still learn on CPUs
            torch.cuda.set_device(local_rank)
        # Torch's own timeout cannot tell a long evaluation from a hang, so the watchdog stands in for it.
        backend, never = "cpu:gloo,cuda:nccl" if cuda else "gloo", timedelta(days=20)
        store = open_store(self._timeout)
        watchdog = _Watchdog(open_store(self._timeout), rank, size, self._timeout)
        try:
            with heartbeat.awaiting_ranks():
                dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=never)
        except BaseException:
            watchdog.stop()
            raise
        self._watchdog = watchdog
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._own_group.close()
        if self._watchdog:
            self._watchdog.stop()
            self._watchdog = None
            if not (failure and torch.cuda.is_initialized()):  # NCCL would wait for a collective that never comes
                dist.destroy_process_group()


class _Watchdog:
    """Ends this process once some rank has waited for `timeout` seconds in which none has made progress.

    One thread asks the store and another keeps the time, because the store's machine may be the one that hangs.
    """

    running = 0

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._ranks, self._timeout = store, rank, range(size), timeout
        self._interval = min(5.0, timeout / 5)
        self._progress = 0
        self._waiting: tuple[int, set[int]] = (-1, set())  # this rank's beats, and the ranks that waited then
        self._done = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._poll, self._keep_time)]
        for thread in self._threads:
            thread.start()
        _Watchdog.running += 1

    def stop(self) -> None:
        _Watchdog.running -= 1
        heartbeat.enqueued = None
        self._done.set()
        for thread in self._threads:
            thread.join(5)

    def _poll(self) -> None:
        store, beats = self._store, -1
        with suppress(RuntimeError):  # the store has gone with its host; what it last said stands
            while not self._done.wait(self._interval):
                before, beats = beats, heartbeat.beats
                progress = store.add("progress", int(beats != before))
                if progress == self._progress:
                    if heartbeat.waiting:
                        store.set(f"{progress}/waiting/{self._rank}", "")
                    self._waiting = beats, {rank for rank in self._ranks if store.check([f"{progress}/waiting/{rank}"])}
                self._progress = progress

    def _keep_time(self) -> None:
        seen, still = None, 0.0  # counting intervals, not the clock, forgives a job that was suspended as a whole
        while not self._done.wait(self._interval):
            now = heartbeat.beats, self._progress
            seen, still = now, still + self._interval if now == seen else 0.0
            beats, waiting = self._waiting
            waiting = (waiting if beats == heartbeat.beats else set()) | ({self._rank} if heartbeat.waiting else set())
            if waiting and still >= self._timeout:
                self._abort([rank for rank in self._ranks if rank not in waiting])

    def _abort(self, stuck: list[int]) -> None:
        """The main thread is inside a collective or hangs, so no exception can reach it."""
        cause = (
            f"rank {', '.join(map(str, stuck))} is stuck"
            if stuck
            else "the ranks run different pipelines, or an exchange between them hangs"
        )
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = f"Rank {self._rank} is at:\n{''.join(traceback.format_stack(frame))}"
        message = (
            f"error: No rank has made progress for {self._timeout:g} s: {cause}. "
            "If a middleware really takes that long, raise rank_timeout, or DistContext's timeout.\n"
        )
        os.write(2, (stack + message if self._rank in stuck or not stuck else message).encode())
        os._exit(1)
