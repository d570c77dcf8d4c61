"""Images that are not uint8 pixels, and so reach the network unscaled: a warning, and the wrapper that scales them."""

import logging
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import has_pixels
from rlpipe.envs.spaces.records import Space, is_composite, parts
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


class ScaleImages(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Scales images such as float32 up to 255, or uint16 depth, from their Box's bounds to float32 from 0 to 1.

    It also finds them in a Dict or Tuple, and leaves the other parts as they are.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not _unscaled(env.observation_space):
            raise UsageError(
                f"{env.observation_space} has no image to scale; give the image's Box its true, finite bounds, "
                "or remove ScaleImages"
            )
        self.observation_space = _scaled_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        """Scale the images in one observation to [0, 1]."""
        return _scaled(self.env.observation_space, self.observation_space, observation)


def warn_of_unscaled_images(env: EnvDescription, normalized: bool) -> None:
    """Warn of images that reach the network unscaled. With `normalized`, flattened ones (rank 2 or 4) are exempt."""
    images = [image for image in _unscaled(env.observation_space) if len(image.shape) == 3 or not normalized]
    if images:
        log.warning(
            "Images of %s in %s reach the network unscaled, since only uint8 up to 255 is scaled to [0, 1]. "
            "Unless your model scales them, add rlpipe.envs:ScaleImages to env.wrappers, or wrap the env in it",
            env.name,
            images[0],
        )


def _unscaled(space: Space) -> list[spaces.Box]:
    """The parts with the shape of an image, and the same large, finite bounds for every pixel."""
    if is_composite(space):
        return [image for _, _, part in parts(space) for image in _unscaled(part)]
    if not isinstance(space, spaces.Box) or has_pixels(space):
        return []
    rank = len(space.shape)
    low, high = float(space.low.min()), float(space.high.max())
    has_image_shape = rank in (3, 4) or (rank == 2 and min(space.shape) > 4)
    is_uniform = space.low.max() == low and space.high.min() == high
    return [space] if has_image_shape and is_uniform and 100 <= high - low < 2**32 else []


def _scaled_space(space: Space) -> Space:
    if not _unscaled(space):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _scaled_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_scaled_space, space))
    return spaces.Box(0, 1, space.shape, np.float32)


def _scaled(source: Any, target: Any, value: Any) -> Any:
    if source is target:
        return value
    if isinstance(source, spaces.Box):
        low, high = float(source.low.flat[0]), float(source.high.flat[0])
        return (np.asarray(value, np.float32) - low) / (high - low)
    scaled = {key: _scaled(part, target[key], value[key]) for _, key, part in parts(source)}
    return {**value, **scaled} if isinstance(source, spaces.Dict) else tuple(scaled.values())
