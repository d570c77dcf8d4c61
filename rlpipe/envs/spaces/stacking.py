"""Frame stacking, for `env.frame_stack`: the last few encoded observations, joined along their first axis."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, holds_tensors
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.observations import ObservationCodec, in_order
from rlpipe.envs.spaces.records import Space, is_composite

UNSTACKED = (masks.KEY, "achieved_goal", "desired_goal")
"""The parts of a Dict that keep only their newest value. Hindsight replay swaps goals, so they must be single."""


class FrameStack(ObservationCodec):
    """The codec of `count` observations, oldest first. Vectors are end to end, and images are joined as channels.

    `frame` is the codec of one. The methods take batches of arrays or of tensors, and keep no state.
    """

    def __init__(self, space: Space, frame: ObservationCodec, count: int) -> None:
        super().__init__(space)
        self._frame, self.count = frame, count
        shapes = tuple(part.shape[1:] for part in in_order(self.zeros(1)))
        self.shape = shapes if is_composite(space) else shapes[0]
        sizes: list[int] = []
        map_stacked(lambda part: sizes.append(math.prod(part.shape)), frame.zeros(1))
        self.frame_size = sum(sizes)
        """How many numbers of one observation are stacked."""

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        """Encode each row as the first stack of an episode."""
        return self.first(self._frame.encode(rows, like))

    def decode(self, encoded: Any) -> Any:
        return self._frame.decode(self.newest(encoded))

    def first(self, obs: Any) -> Any:
        """An episode's first stack repeats its first observation. Zeros would depend on the units and the offset."""
        return map_stacked(lambda part: joined([part] * self.count), obs)

    def push(self, stack: Any, obs: Any) -> Any:
        """A new stack with `obs` added, and without the oldest observation."""
        return map_stacked(lambda part, old: joined([old[:, part.shape[1] :], part]), obs, stack)

    def newest(self, stack: Any) -> Any:
        return map_stacked(lambda part: part[:, -(part.shape[1] // self.count) :], stack)


def map_stacked(function: Callable[..., Any], obs: Any, *others: Any) -> Any:
    """Like `tree_map`, but the `UNSTACKED` parts of `obs` stay as they are."""
    if not isinstance(obs, Batch):
        return function(obs, *others)
    mapped = Batch(obs)
    for name, part in obs.items():
        if name not in UNSTACKED:
            mapped[name] = map_stacked(function, part, *(other[name] for other in others))
    return mapped


def joined(parts: list[Any]) -> Any:
    """Concatenate arrays, or tensors, along the axis after the batch's."""
    return sys.modules["torch"].cat(parts, 1) if holds_tensors(parts[0]) else np.concatenate(parts, 1)
