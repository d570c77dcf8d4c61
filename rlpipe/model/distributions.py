"""Action distributions as plain tensor maths.

Unlike `torch.distributions`, they never branch on a tensor's value, so a loss that uses them can be traced,
and they sample from a generator that the caller owns.
"""

import math
from typing import Protocol

import torch
from torch import Tensor


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    """Noise in (0, 1), shaped like `like`. It is drawn on the CPU, so a seed means the same on any device."""
    return torch.empty(like.shape).uniform_(1e-30, 1, generator=generator).to(like.device)


def normal(like: Tensor, generator: torch.Generator) -> Tensor:
    """Standard normal noise, drawn as by `uniform`."""
    return torch.empty(like.shape).normal_(generator=generator).to(like.device)


class Distribution(Protocol):
    """A batch of distributions over actions. `log_prob`, `entropy` and `kl_from` return one number a row."""

    @property
    def params(self) -> Tensor:
        """Everything that defines the distributions, as `[batch, n]`."""

    def sample(self, generator: torch.Generator) -> Tensor: ...

    def mode(self) -> Tensor: ...

    def log_prob(self, action: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...

    def kl_from(self, old_params: Tensor) -> Tensor:
        """KL(old, self), where `old_params` are the `params` of an earlier distribution."""


class Categorical:
    """One of several actions, from logits `[batch, actions]`."""

    def __init__(self, logits: Tensor) -> None:
        self.params = logits.log_softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Each action rings after an exponential wait whose rate is its probability, and the first wins."""
        return (self.params.exp() / -uniform(self.params, generator).log()).argmax(-1)

    def mode(self) -> Tensor:
        return self.params.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.params.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.params.exp() * self.params).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        return (old_params.exp() * (old_params - self.params)).sum(-1)


class Gaussian:
    """Independent normals, from a mean `[batch, dimensions]` and a log deviation that broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    @property
    def params(self) -> Tensor:
        return torch.cat([self.mean, self.log_std], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.mean + self.log_std.exp() * normal(self.mean, generator)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return (-0.5 * z.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        old_mean, old_log_std = old_params.chunk(2, -1)
        log_ratio, z = old_log_std - self.log_std, (old_mean - self.mean) / self.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)
