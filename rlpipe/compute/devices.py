"""Choosing a device, and what its processor is good at."""

import logging

import torch

from rlpipe.compute.tensors import CPU
from rlpipe.utils.command import index_on_machine
from rlpipe.utils.errors import UsageError
from rlpipe.utils.machine import cpu_features

log = logging.getLogger(__name__)


def choose_device(name: str | None, cuda: bool) -> torch.device:
    """The device that `policy.device` names, or else `policy.cuda` asks for."""
    if name in (None, "auto"):
        if (cuda or name) and torch.cuda.is_available():
            return torch.device("cuda", _own_gpu())
        if cuda:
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


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Elsewhere torch emulates that, more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(cpu_features() & {"avx512_bf16", "amx_bf16"})
