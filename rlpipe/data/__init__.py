"""Experience as columns of arrays: batches, returns and replay."""

from rlpipe.data.batch import Batch
from rlpipe.data.buffer import BufferMiddleware, ReplayBuffer
from rlpipe.data.ding import DequeBuffer

__all__ = ["Batch", "BufferMiddleware", "DequeBuffer", "ReplayBuffer"]
