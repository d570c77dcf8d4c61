"""Faults of an env that show in a few of its transitions. `rlpipe check` and the start of a run look for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpipe.data.batch import Batch, leaves
from rlpipe.envs.spaces import records
from rlpipe.envs.spaces.description import EnvDescription


def bounds_problems(env: EnvDescription, obs: Any) -> Iterator[str]:
    """Describe the first value outside its bounds in each part of a batch of encoded observations."""
    if env.multi_agent:  # an absent agent's rows are zeros, whatever its bounds
        return
    limits = [records.pack_batch(env.observation_space, _limit(env.observation_space, x), 1) for x in ("low", "high")]
    lows, highs = (dict(leaves(Batch(obs=env.observations.encode(rows)))) for rows in limits)
    for path, values in leaves(Batch(obs=obs)):
        if values.dtype == bool or path not in lows or values.shape[1:] != lows[path].shape[1:]:
            continue
        low, high = lows[path].astype(values.dtype), highs[path].astype(values.dtype)
        if (outside := (values < low) | (values > high)).any():
            step, *place = np.argwhere(outside)[0].tolist()
            yield (
                f"{path}{place} was {values[step][*place]:g}, outside its bounds of {low[0][*place]:g} to "
                f"{high[0][*place]:g}. The network gets such values as they are; fix the env or its observation_space"
            )


def changed_rows(obs: Any, next_obs: Any) -> records.Array:
    """Whether each row of a batch of encoded observations differs from that of the next ones."""
    pairs = zip(leaves(Batch(obs=obs)), leaves(Batch(obs=next_obs)), strict=True)
    changed: records.Array = np.any([(a != b).reshape(len(a), -1).any(1) for (_, a), (_, b) in pairs], axis=0)
    return changed


def _limit(space: records.Space, side: str) -> Any:
    if records.is_composite(space):
        return {key: _limit(part, side) for _, key, part in records.parts(space)}
    if isinstance(space, spaces.Box):
        return getattr(space, side)
    if isinstance(space, spaces.MultiBinary):
        return 1 if side == "high" else 0
    return getattr(space, "start", 0)  # any valid value will do, since one-hot parts are not compared
