"""Constraints: limits on the mean of an episode's costs."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from rlpipe.policy.settings import PolicySettings
from rlpipe.utils.settings import NonNegative, Number, Rule, Settings


class LagrangeSettings(Settings):
    """`policy.lagrange`: the gains of the PID controller. Its error is the cost's excess, as a share of the limit."""

    kp: NonNegative = 0.5
    """With `constraints`: the proportional gain, on the logarithm of the multiplier."""
    ki: NonNegative = 1.0
    """With `constraints`: the integral gain, for each 1,000 updates, or each 5% of the budget if that is shorter."""
    kd: NonNegative = 0.5
    """With `constraints`: the derivative gain, which acts only while the cost rises."""


class ConstrainedSettings(PolicySettings):
    """The keys of `policy` with which the bundled recipes keep costs within limits."""

    constraints: Annotated[dict[str, Number], Rule.AT_START, Rule.TASK] = Field(default_factory=dict)
    """Limits on the mean of each episode's sum of an `info` key, such as `{cost: 25}`."""
    lagrange: LagrangeSettings = Field(default_factory=LagrangeSettings)


def excess_over(limits: Mapping[str, float], costs: Mapping[str, float]) -> float:
    """By how much `costs` exceed their `limits` in all, each as a share of its limit unless that is 0."""
    return sum(max(0, costs[key] - limit) / (abs(limit) or 1) for key, limit in limits.items())
