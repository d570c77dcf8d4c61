"""The function that every export computes: a batched `TrainedPolicy.act` on tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array, Space, is_composite, parts
from rlpipe.policy.base import Policy
from rlpipe.tools.served_state import ServedState


class Port(NamedTuple):
    """An input or an output: one array of an observation or an action, an action mask, or what a memory takes."""

    path: tuple[str, ...]
    """Its role, then any agent, then any keys of a Dict or Tuple."""
    space: Space
    mask_spans: Sequence[tuple[int, int]] = ()
    """For an action mask, the `(start, stop)` of each choice's options."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lowest and the highest value of each element."""
        space = self.space
        if isinstance(space, spaces.Box):
            return space.low, space.high
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            count = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return np.asarray(space.start), np.asarray(space.start + (count - 1))
        return np.zeros(space.shape or (), int), np.ones(space.shape or (), int)

    def example(self, rows: int, near: int = 0) -> Tensor:
        """A batch in which each element has the valid value that is closest to `near`."""
        low, high = self.bounds
        values = np.full((rows, *low.shape), near, self.space.dtype).clip(low, high)
        return torch.from_numpy(values.astype(self.space.dtype))


class Graph(nn.Module):
    """Takes a tensor for each of `inputs` and any `state`. Returns one for each of `actions`, and any next state."""

    def __init__(self, policy: Policy[Any], env: EnvDescription) -> None:
        super().__init__()
        self.model, self.policy, self.env = policy.model, policy, env
        self._served = ServedState(policy, env)
        self.inputs: list[Port] = []
        self.actions: list[Port] = []
        for suffix, member in env.members.items():
            agent = (suffix.removeprefix("."),) if suffix else ()
            self.inputs += _inputs(member, agent)
            self.actions += _leaves(member.action_space, ("action", *agent))
        if self._served.needs_reward:
            self.inputs.append(Port(("reward",), spaces.Box(-np.inf, np.inf, ())))
        size = self._served.size
        self._forgets_absent = bool(size) and env.multi_agent
        if self._forgets_absent:
            self.inputs.append(Port(("present",), spaces.Box(0, 1, (env.streams,), np.bool_)))
        self.state = Port(("state",), spaces.Box(-np.inf, np.inf, (size,))) if size else None
        self.eval()

    @property
    def arguments(self) -> list[Port]:
        """All that `forward` takes."""
        return [*self.inputs, self.state] if self.state else self.inputs

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        given, members = iter(tensors), self.env.members.values()
        own = [x.inputs(x.encode(x.served_tensors(_nested(x.raw_space, given)), _constant)) for x in members]
        inputs = self.env.join_members(own, torch).map(lambda x: x.float() if x.dtype == torch.float64 else x)
        if self._served.needs_reward:
            inputs.reward = next(given)
        present = next(given) if self._forgets_absent else None
        if self.state:
            inputs.state = next(given)
        outputs = self._served.run(self.policy.greedy, inputs)
        chosen = outputs["action"]
        if chosen.is_floating_point():
            chosen = chosen.double()  # as in NumPy; torch would scale a scalar action in float32
        results = []
        for member, action in zip(members, self.env.split_members(chosen), strict=True):
            results += _flat(member.action_space, member.actions.values(action, _constant))
        if present is not None:
            by_agent = outputs["next_state"].unflatten(1, (self.env.streams, -1))
            results.append((by_agent * present[:, :, None].float()).flatten(1))
        elif self.state:
            results.append(outputs["next_state"])
        return results


def _inputs(env: EnvDescription, agent: tuple[str, ...]) -> list[Port]:
    ports, spans = list(_leaves(env.served_space, ("obs", *agent))), env.actions.spans
    if env.mask_in_info:
        return [*ports, Port((masks.KEY, *agent), spaces.Box(0, 1, (sum(env.actions.choices),), np.bool_), spans)]
    return [x._replace(mask_spans=spans) if env.masked and x.path == ("obs", *agent, masks.KEY) else x for x in ports]


def _leaves(space: Space, path: tuple[str, ...]) -> Iterator[Port]:
    if is_composite(space):
        for _, key, part in parts(space):
            yield from _leaves(part, (*path, str(key)))
    else:
        yield Port(path, space)


def _constant(array: Array) -> Tensor:
    """A codec's constant. It goes through a list, since a recording refuses a tensor that is made from an array."""
    return torch.tensor(array.tolist(), dtype=getattr(torch, array.dtype.name))


def _nested(space: Space, tensors: Iterator[Tensor]) -> Any:
    """Nest flat tensors by record field, like rows of the space's `record_type`."""
    if is_composite(space):
        return {field: _nested(part, tensors) for field, _, part in parts(space)}
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return next(tensors).long() if is_index else next(tensors)  # torch cannot index or compare wide unsigned types


def _flat(space: Space, values: Any) -> list[Tensor]:
    if is_composite(space):
        return [tensor for _, key, part in parts(space) for tensor in _flat(part, values[key])]
    return [values.to(getattr(torch, str(space.dtype)))]
