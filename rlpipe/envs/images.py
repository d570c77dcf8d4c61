"""Images that are not uint8 pixels, and so reach the network unscaled: a warning, and the wrapper that scales them."""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium

from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Space
from rlpipe.envs.spaces.scaling import scaled, scaled_space, unscaled_images
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


class ScaleImages(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Scales images such as float32 up to 255, or uint16 depth, from their Box's bounds to float32 from 0 to 1.

    It also finds them in a Dict or Tuple, and leaves the other parts as they are. The scaling is saved with the
    weights, so a loaded or exported policy takes the unscaled images.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not unscaled_images(env.observation_space):
            raise UsageError(
                f"{env.observation_space} has no image to scale; give the image's Box its true, finite bounds, "
                "or remove ScaleImages"
            )
        self.observation_space = scaled_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        """Scale the images in one observation to [0, 1]."""
        return scaled(self.env.observation_space, self.observation_space, observation)


def warn_of_unscaled_images(env: EnvDescription, normalized: bool) -> None:
    """Warn of images that reach the network unscaled. With `normalized`, flattened ones (rank 2 or 4) are exempt."""
    images = [image for image in unscaled_images(env.observation_space) if len(image.shape) == 3 or not normalized]
    if images:
        log.warning(
            "Images of %s in %s reach the network unscaled, since only uint8 up to 255 is scaled to [0, 1]. "
            "Unless your model scales them, add rlpipe.envs:ScaleImages to env.wrappers, or wrap the env in it",
            env.name,
            images[0],
        )


def space_before_scaling(env: gymnasium.Env[Any, Any], keys: Sequence[str] | None) -> Space | None:
    """The space that `ScaleImages` takes, if that is the last wrapper to change observations. `keys` are `obs_keys`."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, ScaleImages):
            space = with_keys(env.env.observation_space, keys)
            return space if unscaled_images(space) else None
        if isinstance(env, gymnasium.ObservationWrapper) or env.observation_space is not env.env.observation_space:
            return None
        env = env.env
    return None
