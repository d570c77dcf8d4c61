"""Drive a native Gymnasium vector env, in any of its autoreset modes."""

import logging
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlpipe.data.batch import holds_tensors, to_arrays
from rlpipe.envs.attributes import Request, mask_owner
from rlpipe.envs.envpool import is_envpool
from rlpipe.envs.images import space_before_scaling
from rlpipe.envs.managers.autoreset import Autoreset, Outcome, where
from rlpipe.envs.managers.formats import DeviceFormat, HostFormat, Info
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces import masks
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.statistics import running_statistics
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import seed_global_generators

log = logging.getLogger(__name__)

Vector = VectorEnv[Any, Any, Any]

_FINAL_KEYS = ("final_obs", "final_observation")  # the second is Gymnasium 0.29's, which ManiSkill keeps


def driver_for(env: Vector, options: EnvOptions) -> "Driver":
    ale_py = sys.modules.get("ale_py")
    kind = _AtariDriver if ale_py and isinstance(env.unwrapped, ale_py.AtariVectorEnv) else Driver
    return kind(env, options)


def _first_array(value: Any) -> Any:
    while isinstance(value, Mapping | tuple) and value:
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return value


class Driver(Autoreset):
    """Steps one native vector env."""

    format: HostFormat | DeviceFormat
    """Whether its rows are arrays or tensors, which `reset` decides."""

    def __init__(self, env: Vector, options: EnvOptions) -> None:
        self.env, self._options = env, options
        self.changes = 0
        """The number of the last attribute change that it has made."""
        self.has_started = False
        # The attribute comes first, since some envs write their mode into metadata that their whole class shares.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._own_mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._mode_is_known = bool(mode) or is_envpool(env)
        self._cut_without_final: Any = False  # which envs were truncated and gave no final observation
        self._warned = self._has_reset = False

    @cached_property
    def description(self) -> EnvDescription:
        env, options = self.env, self._options
        keys = options.obs_keys or getattr(env, "default_obs_keys", None)
        observations = with_keys(env.single_observation_space, keys)
        env_id = getattr(env.unwrapped.spec, "id", None)
        found = EnvDescription(env_id, observations, env.single_action_space, channel_axis=options.channel_axis)
        found.set_frame_stack(options.frame_stack)
        if isinstance(env, SyncVectorEnv):
            found.unscaled_space = space_before_scaling(env.envs[0], options.obs_keys)
        if found.may_have_mask_in_info:
            in_info = masks.KEY in self._seeded_reset(0)[1]
            found.mask_from_method = not in_info and options.mask_method and self._has_mask_method()
            found.mask_in_info = in_info or found.mask_from_method
        found.running_statistics = running_statistics(env)
        return found

    def serve(self, request: Request) -> list[Any]:
        """The answer of each env of a `SyncVectorEnv` or `AsyncVectorEnv`, or else that of the vector env itself."""
        if request.after_reset and not self._has_reset:
            self._seeded_reset(0)
        self.changes = max(self.changes, request.number)
        env = self.env.unwrapped
        chosen = [index for index in request.indices or range(env.num_envs) if index < env.num_envs]
        if isinstance(env, SyncVectorEnv):
            return [request.copy().apply(env.envs[index]) for index in chosen]
        if isinstance(env, AsyncVectorEnv):  # a worker can only call an attribute of its env, or set one
            if request.kind in ("has", "has_method"):
                answers = env.call("has_wrapper_attr", request.name)
                return [found for index, found in enumerate(answers) if index in chosen]
            if request.indices is None:
                method = {"get": "get_wrapper_attr", "set": "set_wrapper_attr"}.get(request.kind)
                words = (method, request.name) if method else (request.name,)
                return list(env.call(*words, *request.args, **request.kwargs))
        if request.indices is not None:
            raise UsageError(f"{type(env).__name__} gives no access to its individual envs; leave indices out")
        return [request.copy().apply(self.env)]

    def reset(self, seeds: Sequence[int], tensors: bool) -> Any:
        """Reset every env, and return the observations. With `tensors`, an env's own stay on their device."""
        description, count = self.description, self.env.num_envs  # describing may reset the envs, so it comes first
        obs, info = self._reset_all(seeds)
        tensor = _first_array(obs) if holds_tensors(_first_array(obs)) else None
        on_device = tensors and tensor is not None
        self.format = (DeviceFormat if on_device else HostFormat)(description, count, tensor)
        self.mode = self._own_mode
        self.has_started, self._cut_without_final = True, False
        if self.mode is AutoresetMode.NEXT_STEP and self._can_restart and not on_device:
            self.mode = AutoresetMode.DISABLED
        rows = self.format.rows(obs, self._with_mask(info))
        self._begin(rows, self.format.flags(np.zeros(count, bool)))
        return rows

    def replace_env(self, env: Vector) -> None:
        """Go on with a new env of the same kind, which has had no reset and no attribute change."""
        self.env, self.changes, self._has_reset = env, 0, False

    def warn_of_guesses(self) -> None:
        """After episodes have ended, warn once of what had to be assumed about them."""
        if not self._mode_is_known:
            self._mode_is_known = True
            log.warning(
                "%s does not say when it resets, so the step after an episode's end is taken to do only that. If it "
                'resets in the step that ends an episode, that is wrong; set its metadata["autoreset_mode"]',
                self.description.name,
            )
        if not self._warned and self._cut_without_final is not False and self._cut_without_final.any():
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

    def _advance(self, actions: Any) -> Outcome:
        form, keys = self.format, self._options.info_keys
        self._actions = form.actions(actions)
        obs, reward, terminated, truncated, info = self.env.step(self._actions)
        rows = form.rows(obs, self._with_mask(info))
        reward, terminated, truncated = form.rewards(reward), form.flags(terminated), form.flags(truncated)
        over = self._games_over(terminated, truncated, info)
        self._info = info
        self._final = next((info[key] for key in _FINAL_KEYS if key in info), None)
        if self._final is not None and not self._mode_is_known:
            self.mode = self._own_mode = AutoresetMode.SAME_STEP
            self._mode_is_known = True
        columns = form.columns(info, keys, over) if info or keys else {}
        return rows, reward, terminated, truncated, over, {}, columns

    def _restart(self, over: Any, obs: Any) -> Any:
        first, info = self._reset_some(over)
        return where(over, self.format.rows(first, self._with_mask(info)), obs)

    def _final_obs(self, over: Any, truncated: Any) -> Any:
        if self._final is None:
            self._cut_without_final = truncated | self._cut_without_final
            return None
        info = self._info.get("final_info")
        return self.format.final_rows(self._final, info if isinstance(info, Mapping) else {}, over)

    def _games_over(self, terminated: Any, truncated: Any, info: Info) -> Any:
        return terminated | truncated

    @property
    def _can_restart(self) -> bool:
        """Under next-step autoreset, whether one env can be reset without stepping the others.

        That needs a partial reset, which an unknown env or wrapper may treat as a full one. Without shared memory,
        the workers of `AsyncVectorEnv` forget a partial reset, and reset again at the next step.
        """
        if isinstance(self.env, AsyncVectorEnv) and self.env.shared_memory:
            return True
        return isinstance(self.env, SyncVectorEnv | CartPoleVectorEnv) or self.env.num_envs == 1

    def _reset_all(self, seeds: Sequence[int]) -> tuple[Any, Info]:
        env = self.env.unwrapped
        if isinstance(env, AsyncVectorEnv):  # a worker can call only an attribute of its env
            env.set_attr("seed_global_generators", [partial(seed_global_generators, each) for each in seeds])
            env.call("seed_global_generators")
        if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
            return self._seeded_reset(list(seeds))
        return self._seeded_reset(seeds[0] >> 1)  # native code may add each env's index to it, in 31 bits

    def _reset_some(self, over: Any) -> tuple[Any, Info]:
        env = self.env
        if self._own_mode is AutoresetMode.NEXT_STEP and env.num_envs == 1:
            obs, *_, info = env.step(self._actions)
            return obs, info
        if isinstance(env, CartPoleVectorEnv):  # it has no partial reset, so step all and restore the unfinished envs
            before = {name: getattr(env, name).copy() for name in ("state", "steps", "prev_done")}
            obs = env.step(self._actions)[0]
            for name, value in before.items():
                setattr(env, name, np.where(over, getattr(env, name), value))
            return obs, {}
        mask = self.format.flags(over)  # a copy, which the env may keep or change
        return env.reset(options={"reset_mask": self.format.for_env(mask)})

    def _seeded_reset(self, seed: Any) -> tuple[Any, Info]:
        self._has_reset = True
        return self.env.reset() if is_envpool(self.env) else self.env.reset(seed=seed)

    def _has_mask_method(self) -> bool:
        if not all(self.serve(Request("has_method", masks.METHOD))):
            return False
        env = self.env.unwrapped
        return not isinstance(env, SyncVectorEnv) or mask_owner(env.envs[0]) is not None

    def _with_mask(self, info: Info) -> Info:
        """Return `info`, or where masks come from `action_masks()`, an info that holds those."""
        if not self.description.mask_from_method:
            return info
        answers = self.serve(Request("call", masks.METHOD))
        return {masks.KEY: answers if len(answers) > 1 else np.reshape(to_arrays(answers[0]), (self.env.num_envs, -1))}


class _AtariDriver(Driver):
    """Drives ale-py's C++ env, which with `life_loss_info` reports `terminated` at a lost life but does not reset."""

    def __init__(self, env: Vector, options: EnvOptions) -> None:
        super().__init__(env, options)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise UsageError("AtariVectorEnv must step all of its envs together; leave its batch_size out")

    @property
    def _can_restart(self) -> bool:
        return self.env is self.env.unwrapped or super()._can_restart

    def _games_over(self, terminated: Array, truncated: Array, info: Info) -> Any:
        lives, began = self._lives, self._began
        self._note_games(info)
        restarted = self._began != began
        if self.mode is AutoresetMode.SAME_STEP:
            return restarted
        if self.mode is AutoresetMode.NEXT_STEP:
            restarted &= ~self.over
        if restarted.any():
            raise UsageError(
                "AtariVectorEnv restarted a game that had lives left, as episodic_life=True does; "
                "use life_loss_info=True in its place, or autoreset_mode='SameStep'"
            )
        lost_a_life = (self._lives > 0) & (self._lives < lives)
        return truncated | (terminated & ~lost_a_life)

    def _reset_all(self, seeds: Sequence[int]) -> tuple[Any, Info]:
        obs, info = self._seeded_reset(np.array(seeds) >> 1)
        self._note_games(info)
        return obs, info

    def _reset_some(self, over: Array) -> tuple[Any, Info]:
        if self.env is self.env.unwrapped:
            obs, info = self.env.reset(options={"reset_mask": over.copy()})
        else:  # a wrapped env has num_envs == 1 here, so no other env is stepped
            obs, *_, info = self.env.step(self._actions)
        self._note_games(info)
        return obs, info

    def _note_games(self, info: Info) -> None:
        """Note each game's lives, and the frame at which it began."""
        self._lives, self._began = info["lives"].copy(), info["frame_number"] - info["episode_frame_number"]
