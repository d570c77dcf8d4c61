"""The space codec: observations into arrays for a network, and a network's outputs into legal actions.

Training, `load_policy` and export all go through it. Every method takes and returns a batch.
"""

from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlpipe.utils.errors import UsageError

Array = NDArray[Any]


class ObservationCodec(ABC):
    shape: tuple[int, ...]
    """Of one encoded observation."""

    @abstractmethod
    def encode(self, observations: Array) -> Array: ...


class ActionCodec(ABC):
    kind: Literal["discrete", "continuous"]
    size: int
    """The number of choices, or of dimensions."""

    @abstractmethod
    def decode(self, actions: Array) -> Array: ...

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Uniformly random actions, as a network would give them."""


def observation_codec(space: spaces.Space[Any]) -> ObservationCodec:
    if isinstance(space, spaces.Box):
        return _Image(space) if space.dtype == np.uint8 and len(space.shape) == 3 else _Values(space)
    if isinstance(space, spaces.Discrete):
        return _OneHot(space)
    raise UsageError(f"Observations in {space} are not supported; wrap the env so that it gives a Box or Discrete")


def action_codec(space: spaces.Space[Any]) -> ActionCodec:
    if isinstance(space, spaces.Box):
        return _Bounded(space)
    if isinstance(space, spaces.Discrete):
        return _Choice(space)
    raise UsageError(f"Actions in {space} are not supported; wrap the env so that it takes a Box or Discrete")


class _Values(ObservationCodec):
    """Any Box that is not an image keeps its shape and dtype; a scalar becomes a vector of one."""

    def __init__(self, space: spaces.Box) -> None:
        self.shape = space.shape or (1,)

    def encode(self, observations: Array) -> Array:
        return observations.reshape(len(observations), *self.shape)


class _Image(ObservationCodec):
    """A uint8 Box of rank 3 stays uint8, with channels first. The channel axis is the shorter of the outer two."""

    def __init__(self, space: spaces.Box) -> None:
        first, middle, last = space.shape
        self._channels_last = last < first
        self.shape = (last, first, middle) if self._channels_last else space.shape

    def encode(self, observations: Array) -> Array:
        return observations.swapaxes(1, 3).swapaxes(2, 3) if self._channels_last else observations


class _OneHot(ObservationCodec):
    def __init__(self, space: spaces.Discrete[Any]) -> None:
        self.shape = (int(space.n),)
        self._values = np.arange(space.start, space.start + space.n)

    def encode(self, observations: Array) -> Array:
        one_hot: Array = observations[:, None] == self._values
        return one_hot


class _Choice(ActionCodec):
    kind = "discrete"

    def __init__(self, space: spaces.Discrete[Any]) -> None:
        self.size, self._start = int(space.n), int(space.start)

    def decode(self, actions: Array) -> Array:
        return actions + self._start if self._start else actions

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return rng.integers(self.size, size=count)


class _Bounded(ActionCodec):
    """A network acts in [-1, 1], which is stretched over each dimension that has two bounds, and then clipped."""

    kind = "continuous"

    def __init__(self, space: spaces.Box) -> None:
        self._space, self.size = space, int(np.prod(space.shape))
        self._low, self._high = space.low.astype(np.float64), space.high.astype(np.float64)
        bounded = np.maximum(abs(self._low), abs(self._high)) < 1e30  # some envs write float32's limit for "none"
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2

    def decode(self, actions: Array) -> Array:
        stretched = actions.reshape(len(actions), *self._space.shape) * self._radius + self._centre
        legal: Array = stretched.clip(self._low, self._high)
        return (legal if self._space.low.dtype.kind == "f" else legal.round()).astype(self._space.dtype)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)
