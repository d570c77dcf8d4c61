"""Scaling images that are not uint8 pixels from their bounds to [0, 1]: in training, serving and export."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.observations import has_pixels
from rlpipe.envs.spaces.records import Space, is_composite, parts


def unscaled_images(space: Space) -> list[spaces.Box]:
    """The parts with the shape of an image, and the same large, finite bounds for every pixel."""
    if is_composite(space):
        return [image for _, _, part in parts(space) for image in unscaled_images(part)]
    if not isinstance(space, spaces.Box) or has_pixels(space):
        return []
    rank = len(space.shape)
    low, high = float(space.low.min()), float(space.high.max())
    has_image_shape = rank in (3, 4) or (rank == 2 and min(space.shape) > 4)
    is_uniform = space.low.max() == low and space.high.min() == high
    return [space] if has_image_shape and is_uniform and 100 <= high - low < 2**32 else []


def scaled_space(space: Space) -> Space:
    """The space of what `scaled` returns. It shares each part that has no such image."""
    if not unscaled_images(space):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, scaled_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(scaled_space, space))
    return spaces.Box(0, 1, space.shape, np.float32)


def scaled(source: Any, target: Any, value: Any) -> Any:
    """Scale the images of one observation. `target` is `scaled_space(source)`."""
    if source is target:
        return value
    if isinstance(source, spaces.Box):
        low, high = float(source.low.flat[0]), float(source.high.flat[0])
        return (np.asarray(value, np.float32) - low) / (high - low)
    by_key = {key: scaled(part, target[key], value[key]) for _, key, part in parts(source)}
    return {**value, **by_key} if isinstance(source, spaces.Dict) else tuple(by_key.values())


def scaled_tensors(source: Space, rows: Any) -> Any:
    """Like `scaled`, for tensors that are nested by record field."""
    if not unscaled_images(source):
        return rows
    if isinstance(source, spaces.Box):
        low, high = float(source.low.flat[0]), float(source.high.flat[0])
        return (rows.float() - low) / (high - low)
    return {field: scaled_tensors(part, rows[field]) for field, _, part in parts(source)}


def image_values(source: Space, value: Any) -> Any:
    """The numbers in those images of one observation that `scaled` changes, end to end."""
    if not is_composite(source):
        return np.ravel(value)
    return np.concatenate([image_values(part, value[key]) for _, key, part in parts(source) if unscaled_images(part)])
