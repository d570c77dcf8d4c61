"""Serialise Gymnasium spaces to and from JSON."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.envs.spaces.records import Array, Space, parts


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, space_to_json(part)] for _, key, part in parts(space)]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_to_json(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    assert isinstance(space, spaces.Box)
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"type": "Box", "shape": list(space.shape), "dtype": dtype, **bounds}


def space_from_json(data: dict[str, Any]) -> Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(part)) for key, part in data["parts"]])
    if kind == "Tuple":
        return spaces.Tuple(map(space_from_json, data["parts"]))
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"])
    if kind == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"], dtype=dtype.type)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["nvec"], dtype.type, start=data["start"])
    low, high = (np.resize(np.array(data[side], object).astype(dtype), data["shape"]) for side in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype.type)


def _bound_to_json(bound: Array) -> list[Any]:
    """Serialise a Box bound: one entry if all are equal, as for images. Infinities become strings, for valid JSON."""
    values = bound.ravel()[:1] if (bound == bound.flat[0]).all() else bound.ravel()
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]
