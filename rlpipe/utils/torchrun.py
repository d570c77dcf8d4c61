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
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from rlpipe.utils.command import launched_processes, launched_rank
from rlpipe.utils.distributed import NO_TIMEOUT, get_rank, get_world_size, heartbeat, in_group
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
    name = _announce_name(meeting, size, timeout) if rank == 0 else _ask_for_name(meeting, rank, timeout)
    return PrefixStore(f"rlpipe/{name}", store)


def _announce_name(store: Store, size: int, timeout: float) -> str:
    """On rank 0, choose a random name, and wait until every other rank has confirmed it.

    Torchrun's restart count would not do as the name, since each machine counts its own restarts.
    """
    name, began = secrets.token_hex(8), time.monotonic()
    while awaited := [rank for rank in range(1, size) if not store.check([f"{name}/confirms/{rank}"])]:
        for rank in awaited:
            if store.check([f"asks/{rank}"]):
                token = store.get(f"asks/{rank}").decode()
                store.set(f"answers/{token}", name)
        _wait_for_ranks(awaited, began, timeout)
    return name


def _ask_for_name(store: Store, rank: int, timeout: float) -> str:
    """Get rank 0's name. The request has a new token, since the store may hold the answers of earlier attempts."""
    token, began = secrets.token_hex(8), time.monotonic()
    store.set(f"asks/{rank}", token)
    while not store.check([f"answers/{token}"]):
        _wait_for_ranks([0], began, timeout)
    name = store.get(f"answers/{token}").decode()
    store.set(f"{name}/confirms/{rank}", "")
    return name


def _wait_for_ranks(ranks: list[int], began: float, timeout: float) -> None:
    if time.monotonic() - began > timeout:
        raise RunError(
            f"The ranks have not met within {timeout:g} s: rank {', '.join(map(str, ranks))} is stuck, or has "
            "not started. If starting really takes that long, raise rank_timeout, or DistContext's timeout"
        )
    time.sleep(_POLL_SECONDS)


def claim_gpu(device: torch.device) -> None:
    """Refuse a GPU that another rank learns on, as NCCL would. This waits for no other rank.

    GPUs go by their UUID, since a scheduler may show each rank only its own, as number 0.
    """
    if device.type != "cuda" or get_world_size() == 1 or "cuda:nccl" not in dist.get_backend_config():
        return
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    rank = os.environ.get("LOCAL_RANK", str(get_rank()))  # unlike the global rank, a restart does not change it
    owner = store.compare_set(f"rlpipe/gpu/{torch.cuda.get_device_properties(device).uuid}", "", rank).decode()
    if owner != rank:
        raise UsageError(
            f"Ranks {owner} and {rank} of this machine would both learn on {device}, but NCCL needs a GPU for each. "
            f"Torch sees {torch.cuda.device_count()} here: lower --nproc-per-node, give policy.device no index, "
            "or set it to cpu"
        )


@contextmanager
def watching_ranks(timeout: float) -> Iterator[None]:
    """Run the watchdog of `DistContext` on a process group that the user's program has opened."""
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
        backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
        store = open_store(self._timeout)
        watchdog = _Watchdog(open_store(self._timeout), rank, size, self._timeout)
        try:
            with heartbeat.awaiting_ranks():
                dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NO_TIMEOUT)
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
            still = still + self._interval if now == seen else 0.0
            seen = now
            beats, ranks = self._waiting
            waiting = set(ranks) if beats == heartbeat.beats else set()
            if heartbeat.waiting:
                waiting.add(self._rank)
            if waiting and still >= self._timeout:
                self._abort([rank for rank in self._ranks if rank not in waiting])

    def _abort(self, stuck: list[int]) -> None:
        """Print the cause and exit. No exception could reach the main thread, which hangs or is inside a collective."""
        if stuck:
            cause = f"rank {', '.join(map(str, stuck))} is stuck"
        else:
            cause = "the ranks run different pipelines, or an exchange between them hangs"
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = f"Rank {self._rank} is at:\n{''.join(traceback.format_stack(frame))}"
        message = (
            f"error: No rank has made progress for {self._timeout:g} s: {cause}. "
            "If a middleware really takes that long, raise rank_timeout, or DistContext's timeout.\n"
        )
        os.write(2, (stack + message if self._rank in stuck or not stuck else message).encode())
        os._exit(1)
