"""A plain function from an env's observation to its action, as a policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.envs.blame import raised_at
from rlpipe.envs.callables import takes
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array, Space
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.imports import import_name

PolicyFunction = Callable[[Any], Any]


class RawPolicy(ABC):
    """Acts on observations as the envs give them."""

    @abstractmethod
    def actions(self, env: EnvDescription, observations: Array) -> Array:
        """Return a row of `env.action_type` for each row of `env.record_type`."""


class FunctionPolicy(RawPolicy):
    """Calls a function for each env. With several agents it takes and returns dicts by agent.

    If one agent's action mask is in its info, a function with a parameter `info` gets it there.
    """

    def __init__(self, function: PolicyFunction | str, key: str = "The policy", clips: bool = True) -> None:
        """`function` may be `module:function`. `key` says in errors where it came from.

        Unless it `clips`, an action outside a Box is an error.
        """
        self._clips = clips
        self._function = import_name(function, key) if isinstance(function, str) else function
        self.name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
        if not callable(self._function):
            raise UsageError(f"{key} is {function!r:.80}, which is not a function from an observation to an action")
        self._takes_info = takes(self._function, "info")

    def actions(self, env: EnvDescription, observations: Array) -> Array:
        """Return a row of `env.action_type` for each row of `env.record_type`."""
        actions = np.zeros(len(observations), env.action_type)
        for index, row in enumerate(observations.copy()):  # the function may change what it gets
            if isinstance(env, TeamDescription):
                self._act_for_team(env, row, actions[index])
            else:
                more = {"info": {masks.KEY: row["1"]}} if env.mask_in_info and self._takes_info else {}
                actions[index] = self._packed(env.action_space, self._call(_observation(env, row), **more))
        return actions

    def refuse_forbidden(self, env: EnvDescription, actions: Array, mask: Array) -> None:
        """Raise if the action mask forbids any of the function's `actions`, which are in a network's form."""
        options = actions.reshape(len(actions), -1)[:, : len(env.actions.choices)].astype(np.int64)
        starts = np.array([start for start, _ in env.actions.spans], np.int64)
        if not (is_legal := np.take_along_axis(mask, options + starts, 1).all(1)).all():
            row = int(np.argmin(is_legal))
            found, allowed = env.actions.decode(actions)[row], mask[row].astype(int).tolist()
            raise UsageError(
                f"{self.name} returned {found}, which the action mask forbids; choose among those that are 1 in "
                f"{allowed!r:.200}"
            )

    def _act_for_team(self, env: TeamDescription, row: Any, actions: Any) -> None:
        acting = [
            (agent, str(number), place, group.env)
            for number, group in enumerate(env.groups)
            for place, agent in enumerate(group.agents)
            if row["goes_on"][env.indices[agent]]
        ]
        chosen = self._call({agent: _observation(own, row[field][place]) for agent, field, place, own in acting})
        for agent, field, place, own in acting:
            if not isinstance(chosen, Mapping) or agent not in chosen:
                raise UsageError(f"{self.name} returned {chosen!r:.80}; return a dict with an action for {agent} too")
            actions[field][place] = self._packed(own.action_space, chosen[agent])

    def _call(self, observation: Any, **more: Any) -> Any:
        try:
            return self._function(observation, **more)
        except Exception as error:
            raise RunError(f"{self.name} raised {error!r}{raised_at(error)}, given {observation!r:.200}") from error

    def _packed(self, space: Space, action: Any) -> Any:
        try:
            return _legal(space, action, self._clips)
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"{self.name} returned {action!r:.80}; have it return an action in {space}") from None


def _observation(env: EnvDescription, row: Any) -> Any:
    return records.unpack(env.observation_space, row["0"] if env.mask_in_info else row)


def _legal(space: Space, action: Any, clips: bool) -> Any:
    """Return an action as a record, or raise `ValueError` if it is not in the space, even after any clipping."""
    if records.is_composite(space):
        return tuple(_legal(part, action[key], clips) for _, key, part in records.parts(space))
    values = np.asarray(action, np.float64).reshape(space.shape or ())
    if not np.isfinite(values).all():
        raise ValueError
    if isinstance(space, spaces.Box):
        clipped = values.clip(space.low, space.high)
        if not (clips or np.allclose(values, clipped, rtol=1e-5, atol=0)):
            raise ValueError
        return clipped
    if (values % 1).any() or not space.contains(values.astype(space.dtype)):
        raise ValueError
    return values
