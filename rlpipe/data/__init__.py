"""Experience as columns of arrays: batches, returns and replay."""

from rlpipe.data.batch import Batch, holds_tensors, leaves, to_arrays
from rlpipe.data.buffer.replay import BufferMiddleware, ReplayBuffer
from rlpipe.data.columns import Rollout, count_transitions, like, with_rows
from rlpipe.data.ding import DequeBuffer
from rlpipe.data.memory import check_rollout_fits
from rlpipe.data.teams import LateRewards, TeamRollout
from rlpipe.data.turns import Turns

__all__ = [
    "Batch",
    "BufferMiddleware",
    "DequeBuffer",
    "LateRewards",
    "ReplayBuffer",
    "Rollout",
    "TeamRollout",
    "Turns",
    "check_rollout_fits",
    "count_transitions",
    "holds_tensors",
    "leaves",
    "like",
    "to_arrays",
    "with_rows",
]
