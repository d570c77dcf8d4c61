"""The stored formats: the run folder, metrics, weights and snapshots."""

from rlpipe.run.folder import Run

__all__ = ["Run"]
