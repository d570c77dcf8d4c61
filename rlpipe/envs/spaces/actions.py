"""The action codec: converts a network's actions to valid env actions, and recorded ones back.

To a network, every action space is some discrete choices, each among a few options, followed by some continuous
dimensions. Its action is an index of shape `[batch]` for a single choice, else `[batch, choices + dimensions]`.
"""

from collections.abc import Callable
from itertools import accumulate, chain, pairwise
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.records import Array, Space, is_composite, pack_batch, parts, select
from rlpipe.utils.errors import UsageError

ActionKind = Literal["discrete", "multi_discrete", "continuous", "hybrid"]
Like = Callable[[Any], Any]
_Encoder = tuple[tuple[str, ...], Any, Any]  # a part's record fields, its offset and its scale


class ActionCodec:
    """Describes an action space to a network, and decodes the network's actions for the env."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.choices: list[int] = []
        """The number of options in each discrete part of an action."""
        self.dimensions = 0
        """The number of continuous action dimensions."""
        self.bounded = True
        """Whether every continuous dimension has a finite lower and upper bound."""
        self._encoders: tuple[list[_Encoder], list[_Encoder]] = [], []  # of the choices, and of the dimensions
        self._decode = self._plan(space, ())
        self._is_composite = is_composite(space)
        discrete: ActionKind = "discrete" if len(self.choices) == 1 else "multi_discrete"
        continuous: ActionKind = "hybrid" if self.choices else "continuous"
        self.kind: str = continuous if self.dimensions else discrete
        sizes = [*self.choices, self.dimensions] if self.dimensions else list(self.choices)
        self.size: int | list[int] = sizes[0] if len(sizes) == 1 else sizes
        """A model's `action_shape`: the number of options in each choice, then the number of continuous dimensions."""

    def decode(self, actions: Array) -> Array:
        """Convert a batch of network actions to valid env actions, as rows of the space's `record_type`."""
        if type(self._space) is spaces.Discrete:
            return (actions + self._space.start if self._space.start else actions).astype(self._space.dtype, copy=False)
        values = self.values(actions)
        if self._is_composite:
            return pack_batch(self._space, values, len(actions))
        rows: Array = values.astype(self._space.dtype, order="C")
        return rows

    def encode(self, rows: Array) -> Array:
        """The inverse of `decode`, for recorded actions."""
        columns = []
        for fields, offset, scale in chain(*self._encoders):
            part = select(rows, fields)
            columns.append(((part - offset) / scale).reshape(len(rows), -1))
        actions = np.concatenate(columns, 1).astype(np.float32 if self.dimensions else np.int64)
        return actions[:, 0] if self.kind == "discrete" else actions

    def values(self, actions: Any, like: Like = np.asarray) -> Any:
        """Decode to values nested like the space, but not yet cast to its dtypes. ONNX export runs this on tensors."""
        columns = actions[:, None] if self.kind == "discrete" else actions
        return self._decode(columns[:, : len(self.choices)], columns[:, len(self.choices) :], like)

    def sample(self, count: int, rng: np.random.Generator, mask: Array | None = None) -> Array:
        """Sample uniformly among the actions that `mask` allows, in the network's format."""
        scores = rng.random((count, sum(self.choices))) + (0 if mask is None else mask)
        chosen = [scores[:, start:stop].argmax(1) for start, stop in self.spans]
        if not self.dimensions:
            return chosen[0] if self.kind == "discrete" else np.stack(chosen, 1)
        return np.column_stack([*chosen, rng.uniform(-1, 1, (count, self.dimensions))]).astype(np.float32)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The `(start, stop)` of each choice's options in a flat action mask."""
        return list(pairwise(accumulate(self.choices, initial=0)))

    def _plan(self, space: Space, fields: tuple[str, ...]) -> Callable[[Any, Any, Like], Any]:
        """Assign the next choices or dimensions to `space`, and return a function that decodes its value from them."""
        if is_composite(space) and len(parts(space)):
            readers = {key: self._plan(part, (*fields, field)) for field, key, part in parts(space)}
            return lambda *arguments: {key: read(*arguments) for key, read in readers.items()}
        if isinstance(space, spaces.Box) and 0 not in space.shape:
            return self._plan_box(space, fields)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return self._plan_choices(counts, space.start, fields)
        if isinstance(space, spaces.MultiBinary):
            return self._plan_choices(np.full(space.shape, 2), 0, fields)
        raise UsageError(
            f"Actions in {space} are not supported; wrap the env so that it takes a Box, Discrete, MultiDiscrete "
            "or MultiBinary, or a Dict or Tuple of these"
        )

    def _plan_choices(self, counts: Any, start: Any, fields: tuple[str, ...]) -> Callable[[Any, Any, Like], Any]:
        first, start = len(self.choices), np.array(start, np.int64)
        self.choices += np.ravel(counts).tolist()
        self._encoders[0].append((fields, start, 1))
        part, shape = slice(first, len(self.choices)), np.shape(counts)
        return lambda choices, _, like: choices[:, part].reshape(-1, *shape) + like(start)

    def _plan_box(self, space: spaces.Box, fields: tuple[str, ...]) -> Callable[[Any, Any, Like], Any]:
        """Rescale the network's [-1, 1] to the range of each bounded dimension, then clip to the Box."""
        part = slice(self.dimensions, self.dimensions + int(np.prod(space.shape)))
        self.dimensions = part.stop
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        limit = 1e30 if space.low.dtype.kind == "f" else 2.0**31 - 1  # a bound this large means unbounded
        bounded = np.maximum(abs(low), abs(high)) < limit
        self.bounded &= bool(bounded.all())
        nearest = np.clip(0.0, low, high)
        first, last = np.where(bounded, low, nearest - 1), np.where(bounded, high, nearest + 1)
        centre, radius = np.array((last + first) / 2), np.array((last - first) / 2)
        self._encoders[1].append((fields, centre, np.where(radius > 0, radius, 1)))
        shape, is_float = (-1, *space.shape), space.low.dtype.kind == "f"

        def read(_: Any, dimensions: Any, like: Like) -> Any:
            legal = (dimensions[:, part].reshape(shape) * like(radius) + like(centre)).clip(like(low), like(high))
            return legal if is_float else legal.round()

        return read
