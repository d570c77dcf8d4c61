"""Where DI-engine's scripts import `ContinuousQAC` from."""

from rlpipe.model.ding import ContinuousQAC

__all__ = ["ContinuousQAC"]
