"""Stepping a vector env that gives tensors, as Isaac Lab's and ManiSkill's do, without leaving its device.

A step never waits for the device. Episodes and faults pile up there, and `catch_up` fetches them.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rlpipe.data.batch import leaves, to_arrays, tree_map
from rlpipe.data.columns import like
from rlpipe.envs.episode import Episode, episodes_of
from rlpipe.envs.infos import Columns, Tally, read_batched
from rlpipe.envs.managers.autoreset import Driver
from rlpipe.envs.managers.base import Step
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.checks import ValueCheck, check_form
from rlpipe.envs.spaces.records import Space, is_composite, parts
from rlpipe.utils.errors import RunError, UsageError


class TensorDriver:
    """Steps a vector env on its device, with encoded observations and actions. `obs` and `info` are from `start`."""

    def __init__(self, driver: Driver, obs: Any, info: Mapping[str, Any], clip_rewards: bool, tally: Tally) -> None:
        self._tally = tally
        self._columns: list[Columns] = []
        self.columns: Columns = {}
        self._driver, self._env, self._clip_rewards = driver, driver.description, clip_rewards
        self._torch, self._count, self._steps = sys.modules["torch"], driver.env.num_envs, 0
        self._constants: dict[int, tuple[Any, Any]] = {}
        self._check = ValueCheck(self._env.observation_space)
        self._over = self._tensor(np.zeros(self._count, bool))
        self._scores, self._lengths = self._over.double(), self._over.long()
        self._history: list[tuple[Any, ...]] = []
        self.valid: Any = None
        self.obs, self._is_faulty = self._read(obs, driver.with_mask(info))
        self._is_faulty |= self._is_stuck(self.obs)

    def step(self, actions: Any) -> Step:
        driver, torch, self._steps = self._driver, self._torch, self._steps + 1
        obs, reward, terminated, truncated, info = driver.env.step(self._decode(self._tensor(actions)))
        reward = self._tensor(reward).reshape(self._count).to(torch.float32, copy=True)
        terminated, truncated = (self._tensor(x).reshape(self._count) != 0 for x in (terminated, truncated))
        (obs, is_faulty), over = self._read(obs, driver.with_mask(info)), terminated | truncated
        final, self.columns = (
            driver.final_obs(info),
            read_batched(info, driver.info_keys, over, self._floats, torch.where),
        )
        next_obs, final_is_faulty, lacks_final = obs, is_faulty, truncated & False
        if driver.mode is AutoresetMode.NEXT_STEP:
            self.valid = ~self._over
            reward, terminated, over = reward * self.valid, terminated & self.valid, over & self.valid
            truncated, is_faulty = truncated | self._over, is_faulty & ~over
            self.columns = {key: values.where(self.valid, np.nan) for key, values in self.columns.items()}
            obs = self._where(over, self.obs, obs)  # the next action is ignored, so any valid observation will do
        elif driver.mode is AutoresetMode.DISABLED:
            if over.any():  # which waits for the device, as the env's own partial reset would
                first, first_info = driver.env.reset(options={"reset_mask": over})
                first, first_is_faulty = self._read(first, driver.with_mask(first_info))
                obs, is_faulty = self._where(over, first, obs), torch.where(over, first_is_faulty, is_faulty)
        elif final is None:
            next_obs, lacks_final = self._where(over, self.obs, obs), truncated
        else:
            next_obs, final_is_faulty = self._read(final, info.get("final_info") or {})
            next_obs = self._where(over, next_obs, obs)
        if self._env.masked:  # no action is taken after the end, but a target may look for the best
            next_obs = next_obs.map(torch.clone)
            next_obs.action_mask |= self._is_stuck(next_obs)[:, None]

        is_faulty = is_faulty | (final_is_faulty & over & ~terminated) | self._is_stuck(obs) | ~reward.isfinite()
        for _, leaf in leaves(next_obs):  # a terminal one may leave a discrete space, but a target multiplies it by 0
            if leaf.is_floating_point():
                is_faulty = is_faulty | ~leaf.reshape(self._count, -1).sum(1).isfinite()
        scores, lengths = self._scores + reward, self._lengths + (1 if self.valid is None else self.valid)
        self._history.append((over, scores, lengths, is_faulty | self._is_faulty, lacks_final))
        self._columns.append(self.columns)
        self._scores, self._lengths, self.obs, self._over = scores * ~over, lengths * ~over, obs, over
        return Step(next_obs, reward.sign() if self._clip_rewards else reward, terminated, truncated, obs, {})

    def catch_up(self) -> list[Episode]:
        if not self._history:
            return []
        history, columns, self._history, self._columns = self._history, self._columns, [], []
        over, scores, lengths, is_faulty, lacks_final = map(self._torch.stack, zip(*history, strict=True))
        has_fault, lacks_any = self._torch.stack([is_faulty.any(), lacks_final.any()]).tolist()
        if has_fault:
            step, index = np.argwhere(to_arrays(is_faulty))[0]
            raise RunError(
                f"Env {index} of {self._env.name}, by step {self._steps - len(history) + step + 1}, returned NaN, "
                "infinity, a value outside a discrete space or a mask that allows nothing; "
                "set policy.storage to host to see the value"
            )
        if lacks_any:
            self._driver.warn_of_missing_final_obs()
        episodes = episodes_of(scores[over], lengths[over])
        if episodes:
            self._driver.warn_of_unknown_mode()
        if not any(columns):
            return episodes
        rest, tallied = iter(episodes), list[Episode]()
        for ended, values in zip(to_arrays(over), columns, strict=True):
            by_env = dict(zip(np.flatnonzero(ended).tolist(), rest, strict=False))
            tallied += self._tally.add({key: to_arrays(each) for key, each in values.items()}, by_env).values()
        return tallied

    def _floats(self, values: Any) -> Any:
        return self._tensor(values).float()

    def _read(self, obs: Any, info: Mapping[str, Any]) -> tuple[Any, Any]:
        """Encoded observations that the env cannot overwrite, and which of them are outside their space."""
        env = self._env
        check_form(env.observation_space, obs, (self._count,))
        env.refuse_unused_mask(obs, info)
        rows = self._fields(env.observation_space, obs)
        is_faulty = self._check.flags(rows, self._constant) | (self._over & False)
        if env.mask_in_info:
            allowed = info.get(masks.KEY, np.zeros((self._count, sum(env.actions.choices)), bool))
            if np.prod(np.shape(allowed)) != self._count * sum(env.actions.choices):
                raise UsageError(f"{masks.KEY} should have shape {[self._count, sum(env.actions.choices)]}")
            rows = {"0": rows, "1": self._tensor(allowed)}
        return env.encode(rows, self._constant), is_faulty

    def _fields(self, space: Space, value: Any) -> Any:
        if is_composite(space):
            return {field: self._fields(part, value[key]) for field, key, part in parts(space)}
        dtype = self._torch.float32 if np.dtype(space.dtype).kind == "f" else None
        return self._tensor(value).detach().to(dtype=dtype, copy=True).reshape(self._count, *space.shape or ())

    def _decode(self, actions: Any) -> Any:
        def typed(space: Space, value: Any) -> Any:
            if not is_composite(space):
                return value.to(self._torch.from_numpy(np.zeros(0, space.dtype)).dtype)
            values = {key: typed(part, value[key]) for _, key, part in parts(space)}
            return values if isinstance(space, Mapping) else tuple(values.values())

        return typed(self._env.action_space, self._env.actions.values(actions, self._constant))

    def _is_stuck(self, encoded: Any) -> Any:
        """Which rows have a choice whose options are all masked."""
        stuck = self._over & False
        for start, stop in self._env.actions.spans if self._env.masked else ():
            stuck |= ~encoded.action_mask[:, start:stop].any(1)
        return stuck

    def _where(self, rows: Any, chosen: Any, others: Any) -> Any:
        return tree_map(lambda a, b: self._torch.where(rows.view(-1, *[1] * (a.ndim - 1)), a, b), chosen, others)

    def _tensor(self, values: Any) -> Any:
        return like(self._driver.tensor, values)

    def _constant(self, array: Any) -> Any:
        """One of a codec's arrays on the device, which is uploaded once."""
        if id(array) not in self._constants:
            tensor = self._tensor(np.array(array))
            self._constants[id(array)] = array, tensor.float() if tensor.is_floating_point() else tensor
        return self._constants[id(array)][1]
