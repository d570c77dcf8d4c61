"""Action distributions as plain tensor maths.

Unlike `torch.distributions`, they never branch on a tensor's value, so a loss that uses them can be traced,
and they sample from a generator that the caller owns.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlpipe.functional.gaussian import gaussian_log_density


def uniform_like(like: Tensor, generator: torch.Generator | np.random.Generator) -> Tensor:
    """Uniform noise from 0 to 1 shaped like `like`, from the generator that `explore` or `learn` is given."""
    if isinstance(generator, np.random.Generator):
        if like.is_cpu:
            return torch.from_numpy(generator.random(like.shape, np.float32))
        generator = device_generator(generator, like.device)
    return _blank(like, generator).uniform_(1e-30, 1, generator=generator).to(like.device)


def normal_like(like: Tensor, generator: torch.Generator | np.random.Generator) -> Tensor:
    """Standard normal noise shaped like `like`, from the generator that `explore` or `learn` is given."""
    if isinstance(generator, np.random.Generator):
        if like.is_cpu:
            return torch.from_numpy(generator.standard_normal(like.shape, np.float32))
        generator = device_generator(generator, like.device)
    return _blank(like, generator).normal_(generator=generator).to(like.device)


def device_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """A generator for noise on `device`, seeded from `rng`."""
    generator = torch.Generator("cpu" if device.type == "meta" else device)
    return generator.manual_seed(int(rng.integers(2**63)))


def _blank(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty(like.shape, device=like.device if like.is_meta else generator.device)


def mask_scores(scores: Tensor, mask: Tensor) -> Tensor:
    """Logits or Q-values with -1e30 wherever `mask` is false. Minus infinity would turn entropies into NaN."""
    return torch.where(mask, scores, -1e30)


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

    def masked(self, mask: Tensor) -> "Distribution":
        """The distribution over only those actions that `mask` allows."""


class Categorical:
    """One of several actions, from logits `[batch, actions]`."""

    def __init__(self, logits: Tensor) -> None:
        self.params = logits.log_softmax(-1)

    def sample(self, generator: torch.Generator) -> Tensor:
        """Sample with the Gumbel-max trick, which needs no cumulative sum."""
        return (self.params.exp() / -uniform_like(self.params, generator).log()).argmax(-1)

    def mode(self) -> Tensor:
        return self.params.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.params.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.params.exp() * self.params).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        return (old_params.exp() * (old_params - self.params)).sum(-1)

    def masked(self, mask: Tensor) -> "Categorical":
        return Categorical(mask_scores(self.params, mask))


class Gaussian:
    """Independent normals, from a mean `[batch, dimensions]` and a log standard deviation that broadcasts to it."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.expand_as(mean)

    @property
    def params(self) -> Tensor:
        return torch.cat([self.mean, self.log_std], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self.mean + self.log_std.exp() * normal_like(self.mean, generator)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return gaussian_log_density(z, self.log_std).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)

    def kl_from(self, old_params: Tensor) -> Tensor:
        old_mean, old_log_std = old_params.chunk(2, -1)
        log_ratio, z = old_log_std - self.log_std, (old_mean - self.mean) / self.log_std.exp()
        return (0.5 * ((2 * log_ratio).exp() + z.square() - 1) - log_ratio).sum(-1)

    def masked(self, mask: Tensor) -> "Gaussian":
        return self


class Joint:
    """Independent choices, perhaps with continuous dimensions. An action has a column for each, in that order."""

    def __init__(self, choices: Sequence[Categorical], dimensions: Gaussian | None = None) -> None:
        self._choices, self._dimensions = choices, dimensions
        self._parts: list[Distribution] = [*choices, dimensions] if dimensions else [*choices]

    @property
    def params(self) -> Tensor:
        return torch.cat([part.params for part in self._parts], -1)

    def sample(self, generator: torch.Generator) -> Tensor:
        return self._joined([part.sample(generator) for part in self._parts])

    def mode(self) -> Tensor:
        return self._joined([part.mode() for part in self._parts])

    def log_prob(self, action: Tensor) -> Tensor:
        columns = [*action[:, : len(self._choices)].long().unbind(1), action[:, len(self._choices) :]]
        return _total([part.log_prob(column) for part, column in zip(self._parts, columns, strict=False)])

    def entropy(self) -> Tensor:
        return _total([part.entropy() for part in self._parts])

    def kl_from(self, old_params: Tensor) -> Tensor:
        olds = old_params.split([part.params.shape[-1] for part in self._parts], -1)
        return _total([part.kl_from(old) for part, old in zip(self._parts, olds, strict=True)])

    def masked(self, mask: Tensor) -> "Joint":
        masks = mask.split([choice.params.shape[-1] for choice in self._choices], -1)
        return Joint(list(map(Categorical.masked, self._choices, masks)), self._dimensions)

    def _joined(self, actions: list[Tensor]) -> Tensor:
        chosen = torch.stack(actions[: len(self._choices)], 1)
        return torch.cat([chosen.float(), actions[-1]], 1) if self._dimensions else chosen


def _total(terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0)


def parameters_of(distribution: Distribution) -> dict[str, Tensor]:
    """The `probabilities` of its discrete options, end to end, and the `mean` and `std` of its continuous ones."""
    if isinstance(distribution, Joint):
        parts = [parameters_of(part) for part in distribution._parts]
        chances = [part.pop("probabilities") for part in parts if "probabilities" in part]
        return {"probabilities": torch.cat(chances, -1), **parts[-1]}
    if isinstance(distribution, Gaussian):
        return {"mean": distribution.mean, "std": distribution.log_std.exp()}
    return {"probabilities": distribution.params.exp()} if isinstance(distribution, Categorical) else {}
