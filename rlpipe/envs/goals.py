"""Recomputing a goal-conditioned env's rewards and terminations, for hindsight experience replay (HER)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.envs.attributes import owner_of
from rlpipe.envs.spaces.observations import observation_codec
from rlpipe.envs.spaces.records import Array, Space, is_composite
from rlpipe.utils.errors import UsageError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
SUCCESS_KEYS = ("is_success", "success")
"""Keys of `info` that are stale once a goal is relabelled, so the env's methods do not get them."""

Infos = list[dict[str, float]]


class GoalTask:
    """Calls an env's `compute_reward` and `compute_terminated` on encoded goals."""

    def __init__(self, env: Any) -> None:
        description = getattr(env, "description", env)  # which leaves out what `env.obs_keys` does
        self.name = getattr(description, "env_id", None) or type(getattr(env, "unwrapped", env)).__name__
        owner, space = owner_of(env, "compute_reward"), description.observation_space
        forms, own_forms = _forms(space), _forms(getattr(owner, "observation_space", space))
        if own_forms and forms != own_forms:
            raise UsageError(
                f"Hindsight replay needs {ACHIEVED} and {DESIRED} as {self.name} gives them, but the policy sees "
                f"{space}; remove the wrapper that changes them, or add both to env.obs_keys"
            )
        if not forms:
            raise UsageError(
                f"Hindsight replay needs Dict observations with {ACHIEVED} and {DESIRED}, but those of {self.name} "
                f"are in {space}; add both, or remove policy.her"
            )
        if is_composite(space[ACHIEVED]) or forms[0] != forms[1]:
            raise UsageError(
                f"With policy.her, an {ACHIEVED} stands in for a {DESIRED}, but {self.name} has them in "
                f"{space[ACHIEVED]} and {space[DESIRED]}; make each one array, in the same space"
            )
        own_space = getattr(owner, "observation_space", space)
        if own_forms and any(_is_rescaled(own_space[key], space[key]) for key in (ACHIEVED, DESIRED)):
            raise _changed_goals(self.name, "compute_reward")
        self._decode = observation_codec(space[ACHIEVED], getattr(description, "channel_axis", "auto")).decode
        self._reward: Any = getattr(owner, "compute_reward", None)
        self._terminated = getattr(owner_of(env, "compute_terminated"), "compute_terminated", None)
        if self._reward is None:
            raise UsageError(
                f"Hindsight replay needs rewards for other goals; give {self.name} a method "
                f"compute_reward({ACHIEVED}, {DESIRED}, info), or remove policy.her"
            )

    def rewards(self, achieved: Array, desired: Array, infos: Infos) -> Array:
        with self._explaining("compute_reward", "a batch of goals and a list of dicts"):
            reward = np.asarray(self._reward(self._decode(achieved), self._decode(desired), infos), np.float32)
        if reward.shape != (len(achieved),):
            raise UsageError(
                f"{self.name}'s compute_reward got {len(achieved)} goals at once, and returned shape {reward.shape}; "
                "have it return a reward for each, as by reducing over axis=-1"
            )
        return reward

    def terminations(self, achieved: Array, desired: Array, infos: Infos) -> Array:
        """Whether each row terminates under these goals. All false if the env has no `compute_terminated`."""
        with self._explaining("compute_terminated", "one row at a time"):
            try:
                if self._terminated:
                    ends = map(self._terminated, self._decode(achieved), self._decode(desired), infos)
                    return np.array(list(ends), bool).reshape(len(achieved))
            except NotImplementedError:  # as in the base class of Gymnasium-Robotics
                self._terminated = None
        return np.zeros(len(achieved), bool)

    @contextmanager
    def _explaining(self, method: str, arguments: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            advice = f"it gets {arguments}, on a copy of the env that was never reset and may be closed"
            if isinstance(error, KeyError):
                is_stale = error.args and error.args[0] in SUCCESS_KEYS
                advice = "compute that from the two goals" if is_stale else "add keys of info to env.info_keys"
            raise UsageError(f"For hindsight replay, {self.name}'s {method} raised {error!r}; {advice}") from error


def refuse_changed_goals(env: gymnasium.Env[Any, Any], name: str) -> None:
    """Reset a spare env, and raise if its wrappers give other goals than the layers that compute from goals do."""
    watches = {}
    for method in ("compute_reward", "compute_terminated"):
        owner, layer = owner_of(env, method), env
        while isinstance(layer, gymnasium.Wrapper) and layer.env is not owner:
            layer = layer.env
        if isinstance(layer, gymnasium.Wrapper):
            layer.env = watches[method] = _GoalWatch(owner)
    outer = _GoalWatch(env)
    outer.reset(seed=0)
    for method, watch in watches.items():
        if not all(np.allclose(outer.goals[key], goal, rtol=1e-3, atol=0) for key, goal in watch.goals.items()):
            raise _changed_goals(name, method)


class _GoalWatch(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Keeps a copy of the last goals that passed through it."""

    def observation(self, observation: Any) -> Any:
        keys = (ACHIEVED, DESIRED) if _forms(self.observation_space) else ()
        self.goals = {key: np.array(observation[key]) for key in keys}
        return observation


def _changed_goals(name: str, method: str) -> UsageError:
    return UsageError(
        f"A wrapper changes the goals of {name}, so hindsight replay would give its {method} goals in other units. "
        f"Give the wrapper a {method} of its own, or remove it, since rlpipe normalises by default"
    )


def _is_rescaled(own: Space, seen: Space) -> bool:
    """Whether both are bounded Boxes, with different bounds."""
    if not (isinstance(own, spaces.Box) and isinstance(seen, spaces.Box) and own.is_bounded() and seen.is_bounded()):
        return False
    return not np.allclose([own.low, own.high], [seen.low, seen.high], rtol=1e-3, atol=0)


def _forms(space: Space) -> list[object]:
    """The spaces of both goals, with a Box reduced to its shape and kind of dtype. Empty if either is missing."""
    if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= set(space):
        return []
    goals = space[ACHIEVED], space[DESIRED]
    return [(each.shape, np.dtype(each.dtype).kind) if isinstance(each, spaces.Box) else each for each in goals]
