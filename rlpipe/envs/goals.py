"""What a goal env would have paid, had its goal been another."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.envs.attributes import owner_of
from rlpipe.envs.spaces.observations import observation_codec
from rlpipe.envs.spaces.records import Array, is_composite
from rlpipe.utils.errors import UsageError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class GoalTask:
    """Calls an env's `compute_reward` and `compute_terminated` on goals as a network gets them."""

    def __init__(self, env: Any) -> None:
        description = getattr(env, "description", env)  # which leaves out what `env.obs_keys` does
        self.name = getattr(description, "env_id", None) or type(getattr(env, "unwrapped", env)).__name__
        space = description.observation_space
        if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= set(space):
            raise UsageError(
                f"Hindsight replay needs Dict observations with {ACHIEVED} and {DESIRED}, but those of {self.name} "
                f"are in {space}; add both, to env.obs_keys too if that is set, or remove policy.her"
            )
        achieved, desired = space[ACHIEVED], space[DESIRED]
        if is_composite(achieved) or _form(achieved) != _form(desired):
            raise UsageError(
                f"With policy.her, an {ACHIEVED} stands in for a {DESIRED}, but {self.name} has them in {achieved} "
                f"and {desired}; make each one array, in the same space"
            )
        self._codec = observation_codec(achieved, getattr(description, "channel_axis", "auto"))
        self._reward, self._terminated = (
            getattr(owner_of(env, name), name, None) for name in ("compute_reward", "compute_terminated")
        )
        if self._reward is None:
            raise UsageError(
                f"Hindsight replay needs rewards for other goals; give {self.name} a method "
                f"compute_reward({ACHIEVED}, {DESIRED}, info), or remove policy.her"
            )

    def outcome(self, achieved: Array, desired: Array, infos: list[dict[str, float]]) -> tuple[Array, Array | None]:
        """The reward of each row, and whether it terminates. That is None if the env does not say."""
        assert self._reward is not None
        achieved, desired = self._codec.decode(achieved), self._codec.decode(desired)
        try:
            reward = np.asarray(self._reward(achieved, desired, infos), np.float32)
            ends = self._terminated and np.array([*map(self._terminated, achieved, desired, infos)], bool).reshape(-1)
        except KeyError as error:
            raise UsageError(
                f"{self.name} looked up {error} to judge a new goal; if that is in its info, add it to env.info_keys"
            ) from error
        if reward.shape != (len(achieved),):
            raise UsageError(
                f"{self.name}'s compute_reward got {len(achieved)} goals at once, and returned shape {reward.shape}; "
                "have it return a reward for each, as by reducing over axis=-1"
            )
        return reward, ends


def _form(space: spaces.Space[Any]) -> object:
    """What decides how a space is encoded. The bounds of a Box do not."""
    return (space.shape, space.dtype == np.uint8) if isinstance(space, spaces.Box) else space
