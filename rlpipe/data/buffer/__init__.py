"""Replay: one columnar storage, and views of it that each have their own middleware."""

from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer

__all__ = ["BufferMiddleware", "ReplayBuffer"]
