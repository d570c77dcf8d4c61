"""The schedule of epsilon-greedy exploration."""

import math
from typing import Literal

from rlpipe.utils.settings import Fraction, PositiveCount, Settings


class EpsilonSettings(Settings):
    type: Literal["linear", "exp"] = "linear"
    """`linear` reaches `end` after `decay` env steps; `exp` is `end + (start - end) * exp(-step / decay)`."""
    start: Fraction = 1.0
    """The first chance of a random action."""
    end: Fraction = 0.05
    """The last."""
    decay: PositiveCount = 10_000
    """The schedule's length, in env steps."""

    def at(self, env_step: int) -> float:
        elapsed = env_step / self.decay
        left = math.exp(-elapsed) if self.type == "exp" else max(0.0, 1 - elapsed)
        return self.end + (self.start - self.end) * left
