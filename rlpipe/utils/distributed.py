"""Collective operations for data-parallel (DDP) training. In a single process, each returns its input."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from rlpipe.utils import arrays
from rlpipe.utils.errors import RunError
from rlpipe.utils.side_thread import on_side_thread, raise_if_cancelled

T = TypeVar("T")

NO_TIMEOUT = timedelta(days=20)
"""Torch's own timeout cannot tell a long evaluation from a hang, so the watchdog stands in for it."""

_AVAILABLE = dist.is_available()
_cpu_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by default group


@dataclass
class Heartbeat:
    """This rank's heartbeat, which the watchdog of `DistContext` monitors."""

    beats: int = 0
    """A progress counter. Slow work increments it, so that waiting ranks do not time out."""
    in_collective: bool = False
    enqueued: Any = None
    """A CUDA event after the newest collective on a GPU, since NCCL's calls return before they finish."""

    @property
    def waiting(self) -> bool:
        if self.in_collective or (event := self.enqueued) is None:
            return self.in_collective
        with torch.cuda.device(event.device):  # the watchdog's threads start on GPU 0, and would open a context there
            return not event.query()

    @contextmanager
    def awaiting_ranks(self) -> Iterator[None]:
        self.in_collective = True
        try:
            yield
        finally:
            self.in_collective = False
            self.beats += 1


heartbeat = Heartbeat()


def report_progress() -> None:
    """Call this in each step of a long loop, so that other DDP ranks keep waiting for this one.

    Under `async_mode`, it raises on the collector's thread once the learner has failed.
    """
    raise_if_cancelled()
    heartbeat.beats += 1


def get_rank() -> int:
    """Return this process's data-parallel (DDP) rank, or 0 outside a process group."""
    return dist.get_rank() if in_group() else 0


def get_world_size() -> int:
    """Return the number of data-parallel (DDP) ranks, or 1 outside a process group."""
    return dist.get_world_size() if in_group() else 1


def in_group() -> bool:
    return _AVAILABLE and dist.is_initialized()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over all ranks, and return it."""
    if get_world_size() > 1 and not on_side_thread():
        _run_collective(dist.all_reduce, tensor)
    return tensor


def totals(*numbers: float) -> list[float]:
    """Return each number summed over all DDP ranks. Every rank must call this at the same point."""
    if get_world_size() == 1:
        return list(numbers)
    return sum_over_ranks(torch.tensor(numbers, dtype=torch.float64)).tolist()


def on_any_rank(condition: bool) -> bool:
    """Whether `condition` holds on any DDP rank, so that all ranks take the same branch."""
    return bool(totals(condition)[0] if in_group() else condition)


def largest(number: int) -> int:
    """Return the maximum of `number`, which is not negative, over all DDP ranks."""
    by_rank = [0] * get_world_size()
    by_rank[get_rank()] = number
    return int(max(totals(*by_rank)))


def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    if get_world_size() > 1:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            _run_collective(partial(dist.broadcast, src=0), dense)
            tensor.detach().copy_(dense)


def from_rank_zero(value: T) -> T:
    """Broadcast rank 0's `value` to every rank, encoded as arrays and JSON."""
    if get_world_size() == 1:
        return value
    message = bytearray(b"".join(arrays.encode(value)) if get_rank() == 0 else b"")
    message += bytes(largest(len(message)) - len(message))
    copy_from_rank_zero([torch.frombuffer(message, dtype=torch.uint8)])
    shared: T = arrays.decode(message)
    return shared


def sync_state(part: Any) -> None:
    """Give every DDP rank the `state_dict` that rank 0 has of a policy, a model or another part."""
    if get_world_size() > 1:
        part.load_state_dict(from_rank_zero(part.state_dict()))


def _cpu_group() -> Any:
    """The group for CPU tensors: None for the default group, or a gloo group beside one that takes only GPU tensors.

    That is what a script gets from `init_process_group("nccl")`, or on a machine with a GPU from naming no backend.
    """
    if (world := dist.group.WORLD) not in _cpu_groups:
        takes_cpu = "cpu:" in dist.get_backend_config()
        _cpu_groups[world] = None if takes_cpu else dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
    return _cpu_groups[world]


def _run_collective(collective: Callable[..., Any], tensor: Tensor) -> None:
    try:
        with heartbeat.awaiting_ranks():
            collective(tensor, group=_cpu_group() if tensor.is_cpu else None)
            if tensor.is_cuda:
                heartbeat.enqueued = torch.cuda.current_stream(tensor.device).record_event()
    except RuntimeError as error:
        raise RunError(f"Rank {get_rank()} has lost another rank, whose own output says why ({error})") from None
