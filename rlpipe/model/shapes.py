"""Support for an `obs_shape` that is a dict of the env's own shapes, rather than a list of the encoded ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlpipe.data.batch import Batch
from rlpipe.envs.spaces.observations import observation_codec


def encoded_shapes(declared: Mapping[str, Any]) -> list[list[int]]:
    """The shape that each part has once it is encoded, in order of name."""
    shapes = []
    for _, part in sorted(declared.items()):
        shapes += encoded_shapes(part) if isinstance(part, Mapping) else [_encoded(part)]
    return shapes


def declared_zeros(declared: Mapping[str, Any], count: int) -> Batch:
    parts = declared.items()
    return Batch(
        {key: declared_zeros(x, count) if isinstance(x, Mapping) else torch.zeros(count, *x) for key, x in parts}
    )


class AsDeclared(nn.Module):
    """Gives a user's encoder each part in its declared shape, such as `[batch]` for `()`, or with channels last."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        super().__init__()
        self._declared = declared

    def forward(self, obs: Batch) -> Any:
        return _as_declared(obs, self._declared)


def _as_declared(obs: Any, declared: Any) -> Batch | Tensor:
    if isinstance(declared, Mapping):
        return Batch({name: _as_declared(obs[name], part) for name, part in declared.items()})
    channels_last = len(declared) == 3 and list(obs.shape[1:]) != list(declared)
    shaped: Tensor = obs.permute(0, 2, 3, 1) if channels_last else obs.reshape(-1, *declared)
    return shaped


def _encoded(shape: list[int]) -> list[int]:
    encoded: Any = observation_codec(spaces.Box(-np.inf, np.inf, tuple(shape))).shape
    return list(encoded)
