"""Running statistics, kept in buffers so that they travel with a model's weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.observations import in_order
from rlpipe.utils.distributed import sum_over_ranks

_ROUNDING = 1e-12  # a standard deviation below this share of the mean is rounding, so the feature is constant
_PIXEL_NOISE = 0.1  # a pixel's least standard deviation, as a share of its channel's, since many never change


def moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance along the first dimension, of the values of all ranks together."""
    values = values.double()
    totals = sum_over_ranks(torch.stack([values.new_full(values.shape[1:], len(values)), values.sum(0)]))
    count, mean = totals[0], totals[1] / totals[0]
    return count, mean, sum_over_ranks((values - mean).square().sum(0)) / count


def standardize(values: Tensor) -> Tensor:
    """Shift and scale a vector to mean 0 and standard deviation 1, over all ranks."""
    _, mean, variance = moments(values)
    return ((values - mean) * _inverse_deviation(mean, variance)).float()


def _inverse_deviation(mean: Tensor, variance: Tensor) -> Tensor:
    """One over the standard deviation, or 0 for a constant. An added epsilon would assume a scale."""
    deviation = variance.sqrt()
    return torch.where(deviation > _ROUNDING * mean.abs(), 1 / deviation, 0)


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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Accept an `ObservationNormalizer`'s state too, since a file does not say which class its tensors are for."""
        for name in ("shift", "scale"):
            if name not in self._buffers and name not in self._parameters:
                state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ObservationNormalizer(RunningMoments):
    """Standardises observations. Make it the first layer of a model, and the policy keeps it up to date.

    The statistics never move while acting, so a rollout is learned from under those that it was collected with.
    A feature that has never varied gives 0. For a part of a Dict, `select` picks that from the whole.
    """

    sample_size: int | None = None
    """The approximate number of observations sampled per iteration for the statistics. None uses all."""
    shift: Tensor
    """What is subtracted from an observation: the mean, in float32."""
    scale: Tensor
    """What that is then multiplied by."""

    def __init__(self, size: int | Sequence[int], select: Callable[[Any], Tensor] | None = None) -> None:
        shape = size if isinstance(size, Sequence) else [size]
        super().__init__(*shape)
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.select = select

    def observe(self, obs: Any) -> None:
        """Update the running statistics with a batch of observations."""
        self.update(self.select(obs) if self.select else obs)

    def update(self, values: Tensor) -> None:
        """Add a batch of `values` to the statistics, over all ranks, and standardise by the new ones."""
        super().update(values)
        self.shift.copy_(self.mean)
        self.scale.copy_(_inverse_deviation(self.mean, self._variance()).clamp(max=torch.finfo().max))

    def has_statistics(self) -> bool:
        """Whether it has observed anything. The meta device holds no values."""
        return not self.count.is_meta and bool(self.count.any())

    def hide_until_observed(self) -> None:
        """Give zeros until there are statistics, so that a run's first actions do not depend on the units either."""
        self.scale.masked_fill_(self.count == 0, 0)

    def forward(self, obs: Tensor) -> Tensor:
        """Standardise `obs` and clip it to [-10, 10], without updating the statistics."""
        return ((obs - self.shift) * self.scale).clamp(-10, 10)

    def _variance(self) -> Tensor:
        return self.var


class PixelNormalizer(ObservationNormalizer):
    """Standardises each pixel of an image, which removes a still background and brings out what moves."""

    sample_size = 64

    def forward(self, obs: Tensor) -> Tensor:
        offset = -self.shift * self.scale
        offset, scale = (torch.empty_like(obs[:1]).copy_(each) for each in (offset, self.scale))  # in obs's layout
        return torch.addcmul(offset, obs, scale).clamp_(-5, 5)

    def _variance(self) -> Tensor:
        of_channel = self.var.mean((1, 2), keepdim=True) + self.mean.var((1, 2), correction=0, keepdim=True)
        return self.var + _PIXEL_NOISE**2 * of_channel


class PartNormalizer(nn.Module):
    """Standardises the `chosen` parts of a Dict or Tuple observation, and passes on the others as they are.

    `shapes` and `chosen` have an entry for each part, in order of name.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], chosen: Sequence[bool]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            normalizer_for(shape, partial(_part, index)) if is_chosen else nn.Identity()
            for index, (shape, is_chosen) in enumerate(zip(shapes, chosen, strict=True))
        )

    def forward(self, obs: Batch) -> Any:
        return _with_parts(obs, [layer(part) for layer, part in zip(self.parts, in_order(obs), strict=True)])


def normalizer_for(shape: Sequence[int], select: Callable[[Any], Tensor] | None = None) -> ObservationNormalizer:
    return PixelNormalizer(shape, select) if len(shape) == 3 else ObservationNormalizer(shape, select)


def _part(index: int, obs: Batch) -> Tensor:
    part: Tensor = in_order(obs)[index]
    return part


def _with_parts(obs: Any, parts: list[Tensor]) -> Any:
    """An observation that is nested like `obs`, and takes its arrays from the front of `parts`."""
    if not isinstance(obs, Batch):
        return parts.pop(0)
    by_name = {name: _with_parts(obs[name], parts) for name in sorted(obs.keys())}
    return Batch({name: by_name[name] for name in obs.keys()})  # noqa: SIM118
