"""Carrying weights over to an env whose observations have gained entries."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import in_order
from rlpipe.utils.errors import UsageError


class Gained(NamedTuple):
    """Where each of the old observation's numbers is among the `size` of the new one."""

    places: list[int]
    size: int

    def widened(self, weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
        """The weights, with zeros for the new inputs of each first layer, and no statistics for those."""
        own, count, result = model.state_dict(), len(self.places), dict(weights)
        parameters = dict(model.named_parameters())
        for name, old in weights.items():
            if name in own and old.ndim and own[name].shape == (*old.shape[:-1], old.shape[-1] + self.size - count):
                new = own[name].cpu().clone()
                if name in parameters:
                    new.zero_()
                new[..., self.places], new[..., self.size :] = old[..., :count], old[..., count:]  # such as an action
                result[name] = new
        return result


def find_gained(before: EnvDescription, env: EnvDescription) -> Gained | None:
    """Match vectors that have grown at their end, and the parts of a Dict that has gained keys. Else return None."""
    if before.multi_agent or env.multi_agent or before.frame_stack != env.frame_stack:
        return None
    old, new = _parts(before), _parts(env)
    if not old.keys() <= new.keys() or any(len(shape) != 1 for shape, _ in (*old.values(), *new.values())):
        return None
    places, start = list[int](), 0
    for path, ((size,), frames) in new.items():
        (kept,), _ = old.get(path, ((0,), frames))
        if kept > size:
            return None
        places += [start + frame * size + entry for frame in range(frames) for entry in range(kept)]
        start += frames * size
    if len(places) == start:
        return None
    _check_appended(before.observation_space, env.observation_space)
    return Gained(places, start)


def _parts(env: EnvDescription) -> dict[str, tuple[tuple[int, ...], int]]:
    """The shape of each part in one frame, and its number of frames, in the order in which an encoder joins them."""
    frame = Batch(obs=env.frame.zeros(1))
    paths = {id(part): path for path, part in leaves(frame)}
    pairs = zip(in_order(frame), in_order(env.observations.zeros(1)), strict=True)
    return {paths[id(one)]: (one.shape[1:], stack.shape[1] // one.shape[1]) for one, stack in pairs}


def _check_appended(old: spaces.Space[object], new: spaces.Space[object]) -> None:
    """Refuse a longer Box whose bounds do not begin with the old ones: its first entries mean something else."""
    if isinstance(old, spaces.Dict) and isinstance(new, spaces.Dict):
        for key in old:
            _check_appended(old[key], new[key])
    elif isinstance(old, spaces.Box) and isinstance(new, spaces.Box) and old.shape != new.shape:
        size = old.low.size
        if not all(np.array_equal(a.ravel(), b.ravel()[:size]) for a, b in ((old.low, new.low), (old.high, new.high))):
            raise UsageError(
                f"init_from observed {old}, and the env has {new}; choose an env with the same spaces, or put the "
                "new entries at the end and keep the bounds of the others"
            )
