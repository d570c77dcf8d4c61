"""Replay: one columnar storage, and views of it that each have their own middleware."""

from rlpipe.data.buffer.replay import BufferMiddleware as BufferMiddleware
from rlpipe.data.buffer.replay import ReplayBuffer as ReplayBuffer
