"""Action distributions as plain tensor maths.

Unlike `torch.distributions`, they never branch on a tensor's value, so a loss that uses them can be traced,
and they sample from a generator that the caller owns.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpipe.functional.gaussian import gaussian_log_density
from rlpipe.utils.host import recording_host


def uniform_like(like: Tensor, generator: torch.Generator | np.random.Generator) -> Tensor:
    """Uniform noise from 0 to 1 shaped like `like`, from the generator that `explore` or `learn` is given."""
    if not isinstance(generator, torch.Generator):
        if like.is_cpu:
            return _from_numpy(generator.random, like)
        generator = device_generator(generator, like.device)
    return _blank(like, generator).uniform_(1e-30, 1, generator=generator).to(like.device)


def normal_like(like: Tensor, generator: torch.Generator | np.random.Generator) -> Tensor:
    """Standard normal noise shaped like `like`, from the generator that `explore` or `learn` is given."""
    if not isinstance(generator, torch.Generator):
        if like.is_cpu:
            return _from_numpy(generator.standard_normal, like)
        generator = device_generator(generator, like.device)
    return _blank(like, generator).normal_(generator=generator).to(like.device)


def device_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """A generator for noise on `device`, seeded from `rng`."""
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    return generator.manual_seed(int(rng.integers(2**63)))


def _from_numpy(draw: Callable[..., Any], like: Tensor) -> Tensor:
    if (host := recording_host()) is None:
        return torch.from_numpy(draw(like.shape, np.float32))
    noise = torch.empty(like.shape, dtype=torch.float32)
    host.run(lambda: draw(dtype=np.float32, out=noise.numpy()), [noise])
    return noise


def _blank(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty(like.shape, device=like.device if like.is_meta else generator.device)


def mask_scores(scores: Tensor, mask: Tensor) -> Tensor:
    """Apply an action mask: set logits or Q-values to -1e30 where `mask` is false. -inf would make entropies NaN."""
    return torch.where(mask, scores, -1e30)


class Distribution(Protocol):
    """A batch of distributions over actions. `log_prob`, `entropy` and `kl_from` return one number a row."""

    @property
    def params(self) -> Tensor:
        """The distribution parameters, as `[batch, n]`."""

    def sample(self, generator: torch.Generator) -> Tensor:
        """Sample one action per row, with noise from `generator`."""

    def mode(self) -> Tensor:
        """The most probable action of each row."""

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability, or log-density, of each row's `action`, as `[batch]`."""

    def entropy(self) -> Tensor:
        """The entropy of each row, as `[batch]`."""

    def kl_from(self, old_params: Tensor) -> Tensor:
        """The KL divergence KL(old, self), where `old_params` are the `params` of an earlier distribution."""

    def masked(self, mask: Tensor) -> "Distribution":
        """The distribution over only those actions that `mask` allows."""


class Categorical:
    """A categorical distribution over discrete actions, from logits `[batch, actions]`."""

    def __init__(self, logits: Tensor) -> None:
        self.params = logits.log_softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Sample with the Gumbel-max trick, which needs no cumulative sum."""
        return (self.params.exp() / -uniform_like(self.params, generator).log()).argmax(-1)

    def mode(self) -> Tensor:
        """The action with the highest probability."""
        return self.params.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-probability of each row's `action`, as `[batch]`."""
        return self.params.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        """The entropy of each row, as `[batch]`."""
        return -(self.params.exp() * self.params).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        """The KL divergence KL(old, self), from the old log-probabilities."""
        return (old_params.exp() * (old_params - self.params)).sum(-1)

    def masked(self, mask: Tensor) -> "Categorical":
        """The distribution renormalised over the actions that `mask` allows."""
        return Categorical(mask_scores(self.params, mask))


class Gaussian:
    """A diagonal Gaussian, from a mean `[batch, dimensions]` and a log standard deviation that broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    @property
    def params(self) -> Tensor:
        """The mean and the log standard deviation, concatenated as `[batch, 2 * dimensions]`."""
        return torch.cat([self.mean, self.log_std], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Sample with the reparameterisation trick, so that gradients flow to the parameters."""
        return self.mean + self.log_std.exp() * normal_like(self.mean, generator)

    def mode(self) -> Tensor:
        """The mean."""
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        """The log-density of `action`, summed over dimensions, as `[batch]`."""
        z = (action - self.mean) / self.log_std.exp()
        return gaussian_log_density(z, self.log_std).sum(-1)

    def entropy(self) -> Tensor:
        """The differential entropy, summed over dimensions, as `[batch]`."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        """The KL divergence KL(old, self), from the old distribution's `params`."""
        old_mean, old_log_std = old_params.chunk(2, -1)
        log_ratio, z = old_log_std - self.log_std, (old_mean - self.mean) / self.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)

    def masked(self, mask: Tensor) -> "Gaussian":
        """Return it unchanged: action masks do not apply to continuous actions."""
        return self


class Joint:
    """Independent distributions for a MultiDiscrete or hybrid action, whose columns are choices, then dimensions."""

    def __init__(self, choices: Sequence[Categorical], dimensions: Gaussian | None = None) -> None:
        self._choices, self._dimensions = choices, dimensions
        self._parts: list[Distribution] = [*choices, dimensions] if dimensions else [*choices]

    @property
    def params(self) -> Tensor:
        """The parameters of all parts, concatenated."""
        return torch.cat([part.params for part in self._parts], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Sample each part independently."""
        return self._joined([part.sample(generator) for part in self._parts])

    def mode(self) -> Tensor:
        """The most probable action of each part."""
        return self._joined([part.mode() for part in self._parts])

    def log_prob(self, action: Tensor) -> Tensor:
        """The sum of the parts' log-probabilities, as `[batch]`."""
        columns = [*action[:, : len(self._choices)].long().unbind(1), action[:, len(self._choices) :]]
        return _total([part.log_prob(column) for part, column in zip(self._parts, columns, strict=False)])

    def entropy(self) -> Tensor:
        """The sum of the parts' entropies, as `[batch]`."""
        return _total([part.entropy() for part in self._parts])

    def kl_from(self, old_params: Tensor) -> Tensor:
        """The KL divergence KL(old, self), summed over the parts."""
        olds = old_params.split([part.params.shape[-1] for part in self._parts], -1)
        return _total([part.kl_from(old) for part, old in zip(self._parts, olds, strict=True)])

    def masked(self, mask: Tensor) -> "Joint":
        """Mask the discrete parts. `mask` holds their masks, concatenated."""
        masks = mask.split([choice.params.shape[-1] for choice in self._choices], -1)
        return Joint(list(map(Categorical.masked, self._choices, masks)), self._dimensions)

    def _joined(self, actions: list[Tensor]) -> Tensor:
        chosen = torch.stack(actions[: len(self._choices)], 1)
        return torch.cat([chosen.float(), actions[-1]], 1) if self._dimensions else chosen


def _total(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0)


def parameters_of(distribution: Distribution) -> dict[str, Tensor]:
    """A distribution's parameters by name: `probabilities` for discrete actions, `mean` and `std` for continuous."""
    if isinstance(distribution, Joint):
        parts = [parameters_of(part) for part in distribution._parts]
        chances = [part.pop("probabilities") for part in parts if "probabilities" in part]
        return {"probabilities": torch.cat(chances, -1), **parts[-1]}
    if isinstance(distribution, Gaussian):
        return {"mean": distribution.mean, "std": distribution.log_std.exp()}
    return {"probabilities": distribution.params.exp()} if isinstance(distribution, Categorical) else {}
