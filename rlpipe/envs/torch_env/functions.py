"""What a `TorchEnv`'s functions take and return."""

from collections.abc import Mapping
from typing import Any, Protocol

import gymnasium
import torch
from torch import Tensor

from rlpipe.envs.managers.formats import map_nested
from rlpipe.envs.spaces import records
from rlpipe.envs.spaces.records import Array, Space

State = dict[str, Tensor]


class Functions(Protocol):
    """The part of a `TorchEnv` that its manager uses."""

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None

    def initial(self, count: int, generator: torch.Generator) -> State: ...

    def transition(self, state: State, action: Any, generator: torch.Generator) -> State: ...

    def observation(self, state: State) -> Any: ...

    def reward(self, state: State, action: Any, next_state: State) -> Tensor: ...

    def terminal(self, state: State) -> Tensor: ...

    def transition_info(self, state: State, action: Any, next_state: State) -> Mapping[str, Tensor]: ...


def is_real(space: Space) -> bool:
    """Whether a space that is not a Dict or Tuple holds floats."""
    return isinstance(space, gymnasium.spaces.Box) and space.low.dtype.kind == "f"


def action_tensors(space: Space, values: Any) -> Any:
    """Give a batch of actions the nesting, the shapes and the types that an env's functions take."""
    if not records.is_composite(space):
        shaped = values.reshape(-1, *space.shape or ())
        return shaped.float() if is_real(space) else shaped.long()
    parts = {key: action_tensors(part, values[key]) for _, key, part in records.parts(space)}
    return parts if isinstance(space, gymnasium.spaces.Dict) else tuple(parts.values())


def observation_rows(space: Space, obs: Any, count: int) -> Array:
    """Copy a batch of an env's observations to rows of the space's `record_type`."""
    return records.pack_batch(space, map_nested(lambda each: each.numpy(force=True), obs), count)
