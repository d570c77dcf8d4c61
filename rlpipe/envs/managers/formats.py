"""How a native vector env's values become rows: as NumPy arrays, or as tensors that stay on the env's device."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.data.columns import like
from rlpipe.envs.infos import Columns, read_batched
from rlpipe.envs.outcomes import one_for_each
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.checks import Misfit, ValueCheck, check_form
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array, Space, is_composite, parts
from rlpipe.utils.errors import UsageError

Info = Mapping[str, Any]

_FLAG = "flag terminated or truncated"


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array of an observation, an action or an info."""
    if isinstance(value, Mapping):
        return {key: map_nested(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(function, part) for part in value)
    return function(value)


def _floats(values: Any) -> Array:
    return np.array(to_arrays(values), float)


class HostFormat:
    """Rows in NumPy, for `count` envs. If the env gives tensors, `tensor` is one of them, which shows its device."""

    def __init__(self, env: EnvDescription, count: int, tensor: Any) -> None:
        self._env, self._count, self._tensor = env, count, tensor

    def actions(self, actions: Array) -> Any:
        """What the env takes, from decoded actions."""
        return self.for_env(records.unpack(self._env.action_space, actions))

    def for_env(self, values: Any) -> Any:
        """Convert arrays to tensors, if the env works with those."""
        return values if self._tensor is None else map_nested(partial(like, self._tensor), values)

    def rewards(self, values: Any) -> Any:
        return one_for_each(_floats(values), self._count, "reward", self._env.name)

    def flags(self, values: Any) -> Any:
        return one_for_each(np.array(to_arrays(values), bool), self._count, _FLAG, self._env.name)

    def columns(self, info: Info, keys: Mapping[str, Any], over: Array) -> Columns:
        return read_batched(info, keys, over, _floats, np.where)

    def rows(self, obs: Any, info: Info) -> Array:
        """Copy a batch of observations, with any action masks in `info`."""
        env, count = self._env, self._count
        if self._tensor is not None:
            obs = map_nested(to_arrays, obs)
            info = {key: map_nested(to_arrays, info[key]) for key in (masks.KEY, f"_{masks.KEY}") if key in info}
        check_form(env.observation_space, obs, (count,))
        env.refuse_unused_mask(obs, info)
        if env.mask_in_info:  # an env that has ended, or that a partial reset left out, may give none
            allowed = np.zeros((count, sum(env.actions.choices)), bool)
            for index in np.flatnonzero(info.get(f"_{masks.KEY}", [masks.KEY in info] * count)):
                allowed[index] = masks.flat_mask(info[masks.KEY][index], env.actions)
            obs = obs, allowed
        return records.pack_batch(env.raw_space, obs, count)

    def final_rows(self, final: Any, info: Info, over: Array) -> Array:
        """Copy the final observations of the envs that are `over`, from a batch or from an array of objects."""
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return self.rows(final, info)
        rows = np.empty(self._count, self._env.record_type)
        for index in np.flatnonzero(over).tolist():
            own_info = {} if info.get(masks.KEY) is None else {masks.KEY: info[masks.KEY][index]}
            try:
                rows[index] = self._env.record(map_nested(to_arrays, final[index]), own_info, ended=True)
            except Misfit as misfit:
                misfit.row = index
                raise
        return rows


class DeviceFormat:
    """Rows as tensors on the device of `tensor`, nested like records. No method waits for the device."""

    def __init__(self, env: EnvDescription, count: int, tensor: Any) -> None:
        self._env, self._count, self._like = env, count, partial(like, tensor)
        self._torch, self._check = sys.modules["torch"], ValueCheck(env.observation_space)
        self._constants: list[tuple[Any, Any]] = []
        self._no_flags = self._like(np.zeros(count, bool))

    def actions(self, actions: Any) -> Any:
        """What the env takes, from a network's actions."""
        return self._typed(self._env.action_space, self._env.actions.values(self._like(actions), self.constant))

    def for_env(self, values: Any) -> Any:
        return values

    def rewards(self, values: Any) -> Any:
        rewards = one_for_each(self._like(values), self._count, "reward", self._env.name)
        return rewards.to(self._torch.float32, copy=True)

    def flags(self, values: Any) -> Any:
        return one_for_each(self._like(values), self._count, _FLAG, self._env.name) != 0

    def columns(self, info: Info, keys: Mapping[str, Any], over: Any) -> Columns:
        return read_batched(info, keys, over, lambda values: self._like(values).float(), self._torch.where)

    def rows(self, obs: Any, info: Info) -> Any:
        """Copy a batch of observations, with any action masks in `info`."""
        env = self._env
        check_form(env.observation_space, obs, (self._count,))
        env.refuse_unused_mask(obs, info)
        rows = self._fields(env.observation_space, obs)
        if not env.mask_in_info:
            return rows
        shape = [self._count, sum(env.actions.choices)]
        allowed = info.get(masks.KEY, np.zeros(shape, bool))
        if np.prod(np.shape(allowed)) != np.prod(shape):
            raise UsageError(f"{masks.KEY} should have shape {shape}")
        return Batch({"0": rows, "1": self._like(allowed).reshape(shape) != 0})

    def final_rows(self, final: Any, info: Info, over: Any) -> Any:
        return self.rows(final, info)

    def encode(self, rows: Any, terminated: Any = None) -> tuple[Any, Any]:
        """Encode rows, and flag the faulty ones. `terminated` comes with those that may be an episode's last."""
        env = self._env
        faulty = self._check.flags(rows["0"] if env.mask_in_info else rows, self.constant, terminated)
        encoded = env.encode(rows, self.constant)
        if env.masked:
            stuck = self._no_flags
            for start, stop in env.actions.spans:
                stuck = stuck | ~encoded.action_mask[:, start:stop].any(1)
            if terminated is None:
                faulty = faulty | stuck
            else:  # no action is taken there, but a target may look for the best
                encoded.action_mask |= stuck[:, None]
        return encoded, faulty

    def constant(self, array: Any) -> Any:
        """One of a codec's arrays on the device, which is uploaded once."""
        for known, tensor in self._constants:
            if known is array:
                return tensor
        tensor = self._like(np.array(array))
        self._constants.append((array, tensor.float() if tensor.is_floating_point() else tensor))
        return self._constants[-1][1]

    def _fields(self, space: Space, value: Any) -> Any:
        if is_composite(space):
            return Batch({field: self._fields(part, value[key]) for field, key, part in parts(space)})
        dtype = self._torch.float32 if np.dtype(space.dtype).kind == "f" else None
        return self._like(value).detach().to(dtype=dtype, copy=True).reshape(self._count, *space.shape or ())

    def _typed(self, space: Space, value: Any) -> Any:
        if not is_composite(space):
            return value.to(self._torch.from_numpy(np.zeros(0, space.dtype)).dtype)
        values = {key: self._typed(part, value[key]) for _, key, part in parts(space)}
        return values if isinstance(space, Mapping) else tuple(values.values())
