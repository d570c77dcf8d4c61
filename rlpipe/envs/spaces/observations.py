"""The observation codec: converts rows of raw observations to arrays for a network.

Training, `load_policy` and export all go through it. Export runs `encode` on tensors, so that keeps to the
operations that arrays and tensors share.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.records import Space, is_composite, parts, record_type
from rlpipe.utils.errors import UsageError

Shape = tuple[int, ...]
ChannelAxis = Literal["auto", "first", "last", "shorter", "none"]


class ObservationCodec(ABC):
    shape: Shape | tuple[Shape, ...]
    """The shape of one encoded observation. For a Dict or Tuple, that of each array, sorted by path."""

    def __init__(self, space: Space) -> None:
        self._space = space

    @abstractmethod
    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        """An array, or a `Batch` for a Dict or Tuple. `like` turns a constant into the type of `rows`."""

    def decode(self, encoded: Any) -> Any:
        """The inverse of `encode`."""
        return encoded.reshape(-1, *self._space.shape or ()).astype(self._space.dtype, copy=False)

    def zeros(self, count: int) -> Any:
        """A batch with the shapes and dtypes of encoded observations."""
        return self.encode(np.zeros(count, record_type(self._space)))


def with_keys(space: Space, keys: Sequence[str] | None) -> Space:
    """The parts of a Dict that `env.obs_keys` chooses, and any action mask."""
    if keys is None:
        if isinstance(space, spaces.Dict):
            _refuse_unsupported_parts(space)
        return space
    if not isinstance(space, spaces.Dict):
        raise UsageError(f"env.obs_keys chooses parts of a Dict, but observations are in {space}; remove it")
    if absent := [key for key in keys if key not in space.keys()]:  # noqa: SIM118
        raise UsageError(f"env.obs_keys names {absent[0]!r}, but the observation has {', '.join(map(str, space))}")
    return spaces.Dict([(key, part) for key, part in space.items() if key in (*keys, masks.KEY)])


def _refuse_unsupported_parts(space: spaces.Dict) -> None:
    """If only some parts are unsupported, say how to leave them out."""
    usable = [key for key in space if _is_supported(space[key])]
    if usable and (others := [key for key in space if key not in usable]):
        raise UsageError(
            f"The observation's part {others[0]!r} is in {space[others[0]]}, which is not supported; "
            f"leave it out by setting env.obs_keys to [{', '.join(map(str, usable))}]"
        )


def _is_supported(space: Space) -> bool:
    try:
        observation_codec(space)
    except UsageError:
        return False
    return True


def observation_codec(space: Space, channel_axis: ChannelAxis = "auto") -> ObservationCodec:
    if is_composite(space) and len(parts(space)):
        return _Composite(space, channel_axis)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    if isinstance(space, spaces.Box) and _is_image(space) and channel_axis != "none":
        return _Image(space, channel_axis)
    if isinstance(space, spaces.Box | spaces.MultiBinary) and 0 not in space.shape:
        return _Values(space)
    raise UsageError(
        f"Observations in {space} are not supported; wrap the env so that it gives a Box, Discrete, MultiDiscrete "
        "or MultiBinary, or a Dict or Tuple of these"
    )


def _is_image(space: spaces.Box) -> bool:
    rank = len(space.shape)
    return rank == 3 or (has_pixels(space) and (rank == 4 or (rank == 2 and min(space.shape) > 4)))


def has_pixels(space: spaces.Box) -> bool:
    return bool(space.dtype == np.uint8 and space.high.max() == 255)


def _storable(rows: Any, stays_uint8: bool) -> Any:
    """`rows` in a dtype that torch computes with. Only pixels may stay uint8 images, which get scaled to [0, 1]."""
    if not isinstance(rows, np.ndarray):
        return rows if stays_uint8 else rows.float()
    if stays_uint8 or rows.dtype.kind != "u":
        return rows
    return rows.astype(np.int16 if rows.dtype == np.uint8 else np.float32)


class _Values(ObservationCodec):
    """A vector or a matrix keeps its shape. Any other rank is flattened."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        shape = space.shape or ()
        self.shape = shape if len(shape) in (1, 2) else (int(np.prod(shape)),)
        # A rollout of uint8 matrices would have the rank of a batch of images, and be scaled as one.
        self._is_uint8 = space.dtype == np.uint8 and len(self.shape) == 1

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        return _storable(rows if rows.shape[1:] == self.shape else rows.reshape(-1, *self.shape), self._is_uint8)


class _Image(ObservationCodec):
    """`[channels, height, width]`, from grey pixels, an image, or a stack of images."""

    def __init__(self, space: spaces.Box, channel_axis: ChannelAxis) -> None:
        super().__init__(space)
        *frames, first, middle, last = space.shape if len(space.shape) > 2 else (1, *space.shape)
        self._channels_last = len(space.shape) > 2 and _has_channels_last(first, middle, last, channel_axis)
        self._pixels = has_pixels(space)
        channels, height, width = (last, first, middle) if self._channels_last else (first, middle, last)
        self.shape = (channels * int(np.prod(frames)), height, width)

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        if self._channels_last:
            rows = rows.swapaxes(-3, -1).swapaxes(-2, -1)
        return _storable(rows.reshape(-1, *self.shape), self._pixels)

    def decode(self, encoded: Any) -> Any:
        if self._channels_last:
            *frames, height, width, channels = self._space.shape or ()
            encoded = np.moveaxis(encoded.reshape(-1, *frames, channels, height, width), -3, -1)
        return super().decode(encoded)


def _has_channels_last(first: int, middle: int, last: int, channel_axis: ChannelAxis) -> bool:
    if channel_axis in ("first", "last"):
        return channel_axis == "last"
    if channel_axis == "auto" and (first == middle) != (middle == last):  # a board may have more planes than rows
        return first == middle
    return last < first


class _OneHot(ObservationCodec):
    """A one-hot vector for each number, end to end."""

    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        super().__init__(space)
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        self._width, self.shape = len(counts), (sum(counts),)
        self._columns = np.repeat(np.arange(len(counts)), counts)
        starts = np.ravel(space.start).tolist()
        self._values = np.concatenate([start + np.arange(count) for start, count in zip(starts, counts, strict=True)])

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        numbers = rows.reshape(-1, self._width)
        return (numbers if self._width == 1 else numbers[:, like(self._columns)]) == like(self._values)

    def decode(self, encoded: Any) -> Any:
        return super().decode(self._values[encoded.nonzero()[1]])


class _Composite(ObservationCodec):
    """A `Batch` with a field for each key of a Dict, or "0", "1", ... for a Tuple."""

    def __init__(self, space: Space, channel_axis: ChannelAxis) -> None:
        super().__init__(space)
        self._parts = [(field, str(key), observation_codec(part, channel_axis)) for field, key, part in parts(space)]
        self.shape = tuple(array.shape[1:] for array in in_order(self.zeros(1)))

    def encode(self, rows: Any, like: Callable[[Any], Any] = np.asarray) -> Any:
        return Batch({name: codec.encode(_dense(rows[field]), like) for field, name, codec in self._parts})

    def decode(self, encoded: Any) -> Any:
        rows = np.zeros(len(encoded), record_type(self._space))
        for field, name, codec in self._parts:
            rows[field] = codec.decode(encoded[name])
        return rows


def _dense(rows: Any) -> Any:
    if not isinstance(rows, np.ndarray):
        return rows
    return np.ascontiguousarray(rows)


def in_order(obs: Any) -> list[Any]:
    """The arrays of an encoded observation, sorted by name at each level."""
    if not isinstance(obs, Batch):
        return [obs]
    return [array for name in sorted(obs.keys()) for array in in_order(obs[name])]
