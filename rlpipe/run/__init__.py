"""The run folder: its metrics and weights, and what can be done with them."""

from rlpipe.run.folder import Run

__all__ = ["Run"]
