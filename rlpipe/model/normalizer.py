"""Running statistics, kept in buffers so that they travel with a model's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.utils.distributed import sum_over_ranks

_PIXEL_NOISE = 0.02  # the least standard deviation of a pixel, since many never change


def moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance along the first dimension, of the values of all ranks together."""
    values = values.double()
    totals = sum_over_ranks(torch.stack([values.new_full(values.shape[1:], len(values)), values.sum(0)]))
    count, mean = totals[0], totals[1] / totals[0]
    return count, mean, sum_over_ranks((values - mean).square().sum(0)) / count


def standardize(values: Tensor) -> Tensor:
    """Shift and scale a vector to mean 0 and standard deviation 1, over all ranks."""
    _, mean, variance = moments(values)
    return ((values - mean) / (variance.sqrt() + 1e-8)).float()


class RunningMoments(nn.Module):
    """A running mean and variance, merged batch by batch (Chan et al., 1979)."""

    count: Tensor
    """The number of samples seen."""
    mean: Tensor
    """The running mean."""
    var: Tensor
    """The running variance."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        for name, start in (("count", 0.0), ("mean", 0.0), ("var", 1.0)):
            self.register_buffer(name, torch.full(shape, start, dtype=torch.float64))

    def update(self, values: Tensor) -> None:
        """Add a batch of `values` to the statistics, over all ranks."""
        count, mean, var = moments(values.reshape(-1, *self.mean.shape))
        share, shift = count / (self.count + count), mean - self.mean
        self.var.lerp_(var, share).add_(share * (1 - share) * shift.square())
        self.mean.add_(share * shift)
        self.count.add_(count)


class ObservationNormalizer(RunningMoments):
    """Standardises observations. Make it the first layer of a model, and the policy keeps it up to date.

    The statistics move after each iteration's updates and never while acting, so a rollout is learned from
    under the statistics that it was collected with. For a part of a Dict, `select` picks that from the whole.
    """

    sample_size: int | None = None
    """The approximate number of observations sampled per iteration for the statistics. None uses all."""

    def __init__(self, size: int | Sequence[int], select: Callable[[Any], Tensor] | None = None) -> None:
        shape = size if isinstance(size, Sequence) else [size]
        super().__init__(*shape)
        self.select = select

    def observe(self, obs: Any) -> None:
        """Update the running statistics with a batch of observations."""
        self.update(self.select(obs) if self.select else obs)

    def forward(self, obs: Tensor) -> Tensor:
        """Standardise `obs` and clip it to [-10, 10], without updating the statistics."""
        return ((obs - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10).float()


class PixelNormalizer(ObservationNormalizer):
    """Standardises each pixel of images in [0, 1], which removes a still background and brings out what moves."""

    sample_size = 64

    def forward(self, obs: Tensor) -> Tensor:
        scale = (self.var + _PIXEL_NOISE**2).rsqrt()
        shift, scale = (torch.empty_like(obs[:1]).copy_(each) for each in (-self.mean * scale, scale))  # obs's layout
        return torch.addcmul(shift, obs, scale).clamp_(-5, 5)
