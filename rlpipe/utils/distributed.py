"""What data-parallel ranks share. A lone process is a world of one, where each call returns its input."""

import torch
import torch.distributed as dist


def _active() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """This process's index among the data-parallel ranks."""
    return dist.get_rank() if _active() else 0


def get_world_size() -> int:
    """The number of data-parallel ranks."""
    return dist.get_world_size() if _active() else 1


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """Replace `tensor` by its sum over all ranks, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def on_any_rank(condition: bool) -> bool:
    """Whether `condition` holds somewhere, so that all ranks take the same branch."""
    if get_world_size() == 1:
        return condition
    return bool(sum_over_ranks(torch.tensor(int(condition))))
