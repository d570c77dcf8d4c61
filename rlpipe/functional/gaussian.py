"""Densities of Gaussian policies."""

import math

from torch import Tensor
from torch.nn.functional import softplus


def gaussian_log_density(noise: Tensor, log_std: Tensor) -> Tensor:
    """The log-density of a normal distribution at `mean + std * noise`, for each element of `noise`."""
    return -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """SAC's reparameterised action and its log-probability (Haarnoja et al., 2018, appendix C).

        u = mean + std * noise        action = tanh(u)        log_prob = sum(log N(u) - log(1 - action^2))

    The inputs and the action are `[batch, dimensions]`, and `log_prob` is `[batch]`. `noise` is standard normal.
    """
    sample = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - sample - softplus(-2 * sample))  # log(1 - tanh^2), without the cancellation
    log_density = gaussian_log_density(noise, log_std) - log_slope
    return sample.tanh(), log_density.sum(1)
