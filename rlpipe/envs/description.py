"""What must be known of an env to act in it, in a form that a weights file can hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlpipe.envs.codec import ActionCodec, ObservationCodec, action_codec, observation_codec


@dataclass
class EnvDescription:
    env_id: str | None
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]

    @property
    def name(self) -> str:
        return self.env_id or "the env"

    @cached_property
    def observations(self) -> ObservationCodec:
        return observation_codec(self.observation_space)

    @cached_property
    def actions(self) -> ActionCodec:
        return action_codec(self.action_space)

    def to_json(self) -> dict[str, Any]:
        return {
            "env_id": self.env_id,
            "observation_space": _space_to_json(self.observation_space),
            "action_space": _space_to_json(self.action_space),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvDescription":
        return cls(data["env_id"], _space_from_json(data["observation_space"]), _space_from_json(data["action_space"]))


def _space_to_json(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    assert isinstance(space, spaces.Box)
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}


def _bound_to_json(bound: NDArray[Any]) -> list[Any]:
    """One entry where all are equal, as for an image. Infinities are text, since JSON has none."""
    values = bound.ravel()[:1] if (bound == bound.flat[0]).all() else bound.ravel()
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _space_from_json(data: dict[str, Any]) -> spaces.Space[Any]:
    if data["type"] == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"])
    dtype = np.dtype(data["dtype"])
    low, high = (np.resize(np.array(data[side], object).astype(dtype), data["shape"]) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype.type)
