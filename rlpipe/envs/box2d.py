"""Make BipedalWalker's episodes independent of one another, so that a resume can replay one."""

import sys
from typing import Any

import gymnasium


def is_bipedal_walker(env: gymnasium.Env[Any, Any]) -> bool:
    module = sys.modules.get("gymnasium.envs.box2d.bipedal_walker")  # importing it would need Box2D
    return module is not None and type(getattr(env, "unwrapped", env)) is module.BipedalWalker


class FreshWorld(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives BipedalWalker a new Box2D world at each reset, as LunarLander makes for itself.

    A reused world solves contacts in an order that depends on every earlier episode.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Replace the Box2D world, then reset the env."""
        walker: Any = self.env.unwrapped
        walker._destroy()
        walker.world = type(walker.world)(gravity=tuple(walker.world.gravity))
        return self.env.reset(seed=seed, options=options)
