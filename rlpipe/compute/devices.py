"""Choosing a device, and what its processor is good at."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from rlpipe.compute.tensors import CPU
from rlpipe.utils.command import index_on_machine
from rlpipe.utils.errors import UsageError
from rlpipe.utils.machine import cpu_features

log = logging.getLogger(__name__)

_learns: ContextVar[Callable[[], bool]] = ContextVar("learns", default=lambda: True)


@contextmanager
def choosing_by_role(learns: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, `auto` asks `learns` whether this process is the learner of its job."""
    token = _learns.set(learns)
    try:
        yield
    finally:
        _learns.reset(token)


def choose_device(name: str | None, cuda: bool) -> torch.device:
    """The device that `policy.device` names, or else `policy.cuda` asks for."""
    if name in (None, "auto"):
        if (cuda or name) and torch.cuda.is_available():
            if _learns.get()() or index_on_machine() < torch.cuda.device_count():
                return torch.device("cuda", _own_gpu())
            log.info("No GPU is left for this node, so it acts on the CPU; policy.device: cuda would share one")
        elif cuda:
            log.info("policy.cuda is set, but there is no GPU: learning on the CPU")
        return CPU
    device = torch.device(str(name))
    if device.type != "cuda":
        return CPU if device == CPU else device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"policy.device is {name}, but torch {torch.__version__} sees {count} GPU{'s' * (count != 1)}; "
            "name one that it sees, or use auto, which falls back to the CPU"
        )
    return torch.device("cuda", _own_gpu() if device.index is None else device.index)


def _own_gpu() -> int:
    """The GPU index that the program has set, or else one assigned round-robin to this machine's processes."""
    return torch.cuda.current_device() or index_on_machine() % torch.cuda.device_count()


@cache
def stream_for(purpose: str, device: torch.device) -> torch.cuda.Stream:
    """The process's CUDA stream for a purpose. Torch hands out the same 32 in turn, so new ones would soon coincide."""
    return torch.cuda.Stream(device)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Elsewhere torch emulates that, more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
