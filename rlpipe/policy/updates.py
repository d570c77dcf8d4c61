"""What follows an iteration's gradient updates."""

import math
from typing import Any

import torch

from rlpipe.compute.update import Metrics
from rlpipe.policy.base import Policy, algorithm_name
from rlpipe.utils.distributed import copy_from_rank_zero
from rlpipe.utils.errors import UsageError


def finish_updates(policy: Policy[Any], updates: list[Metrics]) -> dict[str, float]:
    """Return the mean of each metric that `train_on` gave in one iteration, and sync buffers across DDP ranks.

    A metric or a weight that is NaN or infinite raises `FloatingPointError`.
    """
    means = _means(updates)
    broken = [name for name, mean in means.items() if not math.isfinite(mean)]
    if broken or not policy.compute_backend.is_finite():
        name = algorithm_name(type(policy))
        raise FloatingPointError(f"{name}'s {', '.join(broken) or 'weights'} became NaN or infinite")
    copy_from_rank_zero(policy.model.buffers())  # batch norm's statistics follow each rank's own data
    return means | policy.compute_backend.schedule.metrics(policy.settings.learn)


def _means(updates: list[Metrics]) -> dict[str, float]:
    """The mean of each metric, in one transfer from the device."""
    tensors = [value for metrics in updates for value in metrics.values()]
    on_gpu = tensors and all(getattr(each, "is_cuda", False) and each.numel() == 1 for each in tensors)
    values = iter(torch.stack([each.reshape(()) for each in tensors]).tolist() if on_gpu else tensors)
    series: dict[str, list[float]] = {}
    for metrics in updates:
        for name in metrics:
            try:
                series.setdefault(name, []).append(float(next(values)))
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"The metric {name} should be one number, such as a mean ({error})") from None
    return {name: sum(each) / len(each) for name, each in series.items()}
