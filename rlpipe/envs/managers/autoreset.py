"""Convert each of Gymnasium's autoreset modes to same-step autoreset: an env resets in the step that ends it.

Where that cannot be done, the step that only resets an env is marked as invalid.
"""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlpipe.data.batch import holds_tensors, to_arrays
from rlpipe.data.columns import like
from rlpipe.envs.attributes import Request, mask_owner
from rlpipe.envs.infos import Columns, read_batched
from rlpipe.envs.managers.base import Step
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.checks import Misfit, check_form
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.statistics import running_statistics
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import seed_global_generators

log = logging.getLogger(__name__)

Vector = VectorEnv[Any, Any, Any]

_FINAL_KEYS = ("final_obs", "final_observation")  # the second is Gymnasium 0.29's, which ManiSkill keeps


def driver_for(env: Vector, obs_keys: Sequence[str] | None, reads_mask_method: bool) -> "Driver":
    ale_py = sys.modules.get("ale_py")
    kind = _AtariDriver if ale_py and isinstance(env.unwrapped, ale_py.AtariVectorEnv) else Driver
    return kind(env, obs_keys, reads_mask_method)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array of an observation, an action or an info."""
    if isinstance(value, Mapping):
        return {key: map_nested(function, part) for key, part in value.items()}
    return tuple(map_nested(function, part) for part in value) if isinstance(value, tuple) else function(value)


@cache
def _note_envpools_seed() -> None:
    log.info("EnvPool takes a seed only when it is made, so the run's seed does not reach it; pass it one")


def _as_floats(values: Any) -> Array:
    return np.asarray(to_arrays(values), float)


def first_array(value: Any) -> Any:
    while isinstance(value, Mapping | tuple) and value:
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return value


class Driver:
    """Steps one native vector env, in any autoreset mode, with NumPy arrays."""

    def __init__(self, env: Vector, obs_keys: Sequence[str] | None, reads_mask_method: bool) -> None:
        self.env, self._obs_keys, self._reads_mask_method = env, obs_keys, reads_mask_method
        self.info_keys: Sequence[str] = ()
        self.columns: Columns = {}
        """What the last step's info had of `info_keys`."""
        self.changes = 0
        """The number of the last change that it has made."""
        # The attribute comes first, since some envs write their mode into metadata that their whole class shares.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode, self._mode_is_known = AutoresetMode(mode or AutoresetMode.NEXT_STEP), bool(mode) or self._is_envpool
        self.tensor: Any = None
        """If the env's observations are tensors, one of them, to show their device."""
        self.valid: Array | None = None
        """Without `keeps_in_step`, which envs' last step did more than reset them."""
        self._warned = self._has_reset = False

    @cached_property
    def description(self) -> EnvDescription:
        env, env_id = self.env, getattr(self.env.unwrapped.spec, "id", None)
        found = EnvDescription(env_id, with_keys(env.single_observation_space, self._obs_keys), env.single_action_space)
        masked = found.may_have_mask_in_info and masks.KEY in self._seeded_reset(0)[1]
        may_ask = found.may_have_mask_in_info and self._reads_mask_method and not masked
        by_method = may_ask and all(self.serve(Request("has", masks.METHOD, (True,))))
        if by_method and isinstance(env.unwrapped, SyncVectorEnv):
            by_method = mask_owner(env.unwrapped.envs[0]) is not None
        found = replace(found, mask_in_info=masked or by_method)
        found.mask_from_method = by_method
        found.running_statistics = running_statistics(env)
        return found

    @property
    def keeps_in_step(self) -> bool:
        """Whether one env can be reset without stepping the others.

        Next-step autoreset needs a partial reset for that, which an unknown env or wrapper may treat as a full one.
        Without shared memory, the workers of `AsyncVectorEnv` forget a partial reset, and reset again at the next step.
        """
        known = isinstance(self.env, SyncVectorEnv | CartPoleVectorEnv)
        known |= isinstance(self.env, AsyncVectorEnv) and self.env.shared_memory
        return known or self.mode is not AutoresetMode.NEXT_STEP or self.env.num_envs == 1

    def serve(self, request: Request) -> list[Any]:
        """The answer of each env of a `SyncVectorEnv` or `AsyncVectorEnv`, or else that of the vector env itself."""
        if request.after_reset and not self._has_reset:
            self._seeded_reset(0)
        self.changes, env = max(self.changes, request.number), self.env.unwrapped
        chosen = [index for index in request.indices or range(env.num_envs) if index < env.num_envs]
        if isinstance(env, SyncVectorEnv):
            return [request.copy().apply(env.envs[index]) for index in chosen]
        if isinstance(env, AsyncVectorEnv):  # a worker can only call an attribute of its env, or set one
            if request.kind == "has":
                return [
                    found for index, found in enumerate(env.call("has_wrapper_attr", request.name)) if index in chosen
                ]
            if request.indices is None:
                method = {"get": "get_wrapper_attr", "set": "set_wrapper_attr"}.get(request.kind)
                words = (method, request.name) if method else (request.name,)
                return list(env.call(*words, *request.args, **request.kwargs))
        if request.indices is not None:
            raise UsageError(f"{type(env).__name__} gives no access to its individual envs; leave indices out")
        return [request.copy().apply(self.env)]

    def with_mask(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        """The info that holds the masks of the envs' present state."""
        if not self.description.mask_from_method:
            return info
        answers = self.serve(Request("call", masks.METHOD))
        return {masks.KEY: answers if len(answers) > 1 else np.reshape(to_arrays(answers[0]), (self.env.num_envs, -1))}

    def start(self, seeds: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        """Reset every env, and return the raw observations and info."""
        _ = self.description  # its first use may reset the envs, so it must precede the seeded reset
        one_each = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        if isinstance(workers := self.env.unwrapped, AsyncVectorEnv):  # a worker can call only an attribute of its env
            workers.set_attr("seed_global_generators", [partial(seed_global_generators, each) for each in seeds])
            workers.call("seed_global_generators")
        if self._is_envpool:
            _note_envpools_seed()
        obs, info = self._seeded_reset(list(seeds) if one_each else seeds[0] >> 1)  # native code may take 31 bits
        self.tensor = first_array(obs) if holds_tensors(first_array(obs)) else None
        return obs, info

    def first_rows(self, obs: Any, info: dict[str, Any]) -> Array:
        """The observations that `start` gave."""
        self._obs, self._over = self._rows(obs, self.with_mask(info)), np.zeros(self.env.num_envs, bool)
        return self._obs.copy()

    def step(self, actions: Array) -> tuple[Step, Array]:
        """Step all envs. Return the `Step`, with `episodes` still empty, and a mask of the envs whose episode ended."""
        actions = records.unpack(self.description.action_space, actions)
        if self.tensor is not None:
            actions = map_nested(partial(like, self.tensor), actions)
        obs, *outcome, info = self.env.step(actions)
        obs = next_obs = self._rows(obs, self.with_mask(info))
        reward, terminated, truncated = map(np.array, map(to_arrays, outcome), (float, bool, bool))
        over, final = self._games_over(terminated, truncated, info), self.final_obs(info)
        if not self.keeps_in_step:
            self.valid = ~self._over
            over &= self.valid
            reward, terminated, truncated = reward * self.valid, terminated & self.valid, truncated | self._over
        self.columns = read_batched(info, self.info_keys, over, _as_floats, np.where) if info or self.info_keys else {}
        if self.valid is not None:
            self.columns = {key: np.where(self.valid, values, np.nan) for key, values in self.columns.items()}
        if over.any():
            self.warn_of_unknown_mode()
            if self.mode is AutoresetMode.SAME_STEP:
                next_obs = obs.copy()
                next_obs[over] = self._obs[over] if final is None else self._final_rows(final, info, over)
                if final is None and truncated.any():
                    self.warn_of_missing_final_obs()
            else:  # the action that only resets an env is ignored, so any valid observation will do for choosing it
                obs = next_obs.copy()
                obs[over] = (self._restarted_rows(over, actions) if self.keeps_in_step else self._obs)[over]
        self._obs, self._over = obs, over
        return Step(next_obs, reward, terminated, truncated, obs, {}), over

    def final_obs(self, info: Mapping[str, Any]) -> Any:
        """The last observations of episodes, if `info` has them. That shows an undeclared mode to be same-step."""
        final = next((info[key] for key in _FINAL_KEYS if key in info), None)
        if final is not None and not self._mode_is_known:
            self.mode = AutoresetMode.SAME_STEP
        return final

    def warn_of_unknown_mode(self) -> None:
        """Warn once, at an episode's end, if the env's autoreset mode had to be assumed."""
        if not self._mode_is_known and self.mode is AutoresetMode.NEXT_STEP:
            self._mode_is_known = True
            log.warning(
                "%s does not say when it resets, so the step after an episode's end is taken to do only that. If it "
                'resets in the step that ends an episode, that is wrong; set its metadata["autoreset_mode"]',
                self.description.name,
            )

    def warn_of_missing_final_obs(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                '%s resets in the step that truncates an episode, but gives no info["final_obs"]. '
                "Values bootstrap from the observation before it, which is slightly wrong",
                self.description.name,
            )

    def kill_workers(self) -> None:
        """Stop an `AsyncVectorEnv` that has lost a worker. Its `close` would wait for that worker's step for ever."""
        if isinstance(env := self.env.unwrapped, AsyncVectorEnv):
            for process in env.processes:
                process.kill()
                process.join()
            env.closed = True

    def _seeded_reset(self, seed: Any) -> tuple[Any, dict[str, Any]]:
        self._has_reset = True
        return self.env.reset() if self._is_envpool else self.env.reset(seed=seed)

    @property
    def _is_envpool(self) -> bool:
        return hasattr(self.env.unwrapped, "all_env_ids")

    def _final_rows(self, final: Any, info: dict[str, Any], over: Array) -> Array:
        """The last observations of the envs that are `over`, from a batch of them or an array of objects."""
        final_info: Any = info["final_info"] if isinstance(info.get("final_info"), Mapping) else {}
        if not (isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)):
            return self._rows(final, final_info)[over]
        rows, final_masks = np.empty(len(over), self.description.record_type), final_info.get(masks.KEY)
        for index in np.flatnonzero(over):
            try:
                own_info = {} if final_masks is None else {masks.KEY: final_masks[index]}
                rows[index] = self.description.record(map_nested(to_arrays, final[index]), own_info, ended=True)
            except Misfit as misfit:
                misfit.row = int(index)
                raise
        return rows[over]

    def _restarted_rows(self, over: Array, actions: Any) -> Array:
        obs, info = self._restart(over, actions)
        return self._rows(obs, self.with_mask(info))

    def _rows(self, obs: Any, info: Mapping[str, Any]) -> Array:
        description, count = self.description, self.env.num_envs
        if self.tensor is not None:
            obs, info = map_nested(to_arrays, (obs, {x: info[x] for x in (masks.KEY, f"_{masks.KEY}") if x in info}))
        check_form(description.observation_space, obs, (count,))
        description.refuse_unused_mask(obs, info)
        if description.mask_in_info:  # an env that has ended, or that a partial reset left out, may give none
            allowed = np.zeros((count, sum(description.actions.choices)), bool)
            for index in np.flatnonzero(info.get(f"_{masks.KEY}", [masks.KEY in info] * count)):
                allowed[index] = masks.flat_mask(info[masks.KEY][index], description.actions)
            obs = obs, allowed
        return records.pack_batch(description.raw_space, obs, count)

    def _games_over(self, terminated: Array, truncated: Array, info: dict[str, Any]) -> Array:
        over: Array = terminated | truncated
        return over

    def _restart(self, over: Array, actions: Any) -> tuple[Any, dict[str, Any]]:
        env = self.env
        if self.mode is AutoresetMode.NEXT_STEP and env.num_envs == 1:
            return env.step(actions)[::4]
        if isinstance(env, CartPoleVectorEnv):  # it has no partial reset, so step all and restore the unfinished envs
            before = {name: getattr(env, name).copy() for name in ("state", "steps", "prev_done")}
            obs = env.step(actions)[0]
            for name, value in before.items():
                setattr(env, name, np.where(over, getattr(env, name), value))
            return obs, {}
        return env.reset(options={"reset_mask": over.copy() if self.tensor is None else like(self.tensor, over.copy())})


class _AtariDriver(Driver):
    """Drives ale-py's C++ env, which with `life_loss_info` reports `terminated` at a lost life but does not reset."""

    def __init__(self, env: Vector, obs_keys: Sequence[str] | None, reads_mask_method: bool) -> None:
        super().__init__(env, obs_keys, reads_mask_method)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise UsageError("AtariVectorEnv must step all of its envs together; leave its batch_size out")

    @property
    def keeps_in_step(self) -> bool:
        return self.env is self.env.unwrapped or super().keeps_in_step

    def start(self, seeds: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        seed: Any = np.array(seeds) >> 1
        _, self._has_reset = self.description, True
        return self._note(*self.env.reset(seed=seed))

    def _games_over(self, terminated: Array, truncated: Array, info: dict[str, Any]) -> Array:
        lives, began = self._lives, self._began
        self._note(None, info)
        restarted: Array = self._began != began
        if self.mode is AutoresetMode.SAME_STEP:
            return restarted
        if (restarted if self.keeps_in_step else restarted & ~self._over).any():
            raise UsageError(
                "AtariVectorEnv restarted a game that had lives left, as episodic_life=True does; "
                "use life_loss_info=True in its place, or autoreset_mode='SameStep'"
            )
        over: Array = truncated | (terminated & ~((self._lives > 0) & (self._lives < lives)))
        return over

    def _restart(self, over: Array, actions: Any) -> tuple[Any, dict[str, Any]]:
        if self.env is not self.env.unwrapped:  # a wrapped env has num_envs == 1 here, so no other env is stepped
            obs, *_, info = self.env.step(actions)
            return self._note(obs, info)
        return self._note(*self.env.reset(options={"reset_mask": over.copy()}))

    def _note(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._lives, self._began = info["lives"].copy(), info["frame_number"] - info["episode_frame_number"]
        return obs, info
