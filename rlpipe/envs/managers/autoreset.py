"""Convert each of Gymnasium's autoreset modes to same-step autoreset: an env resets in the step that ends it."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlpipe.envs.managers.base import Step
from rlpipe.envs.spaces import masks, records
from rlpipe.envs.spaces.checks import Misfit, check_form
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.statistics import running_statistics
from rlpipe.utils.errors import UsageError
from rlpipe.utils.seeding import seed_global_generators

Vector = VectorEnv[Any, Any, Any]


def driver_for(env: Vector) -> "Driver":
    ale_py = sys.modules.get("ale_py")
    return _AtariDriver(env) if ale_py and isinstance(env.unwrapped, ale_py.AtariVectorEnv) else Driver(env)


class Driver:
    """Steps one native vector env, in any autoreset mode, so that every step of every env is a real transition."""

    def __init__(self, env: Vector) -> None:
        self.env = env
        # The attribute comes first, since some envs write their mode into metadata that their whole class shares.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)

    @cached_property
    def description(self) -> EnvDescription:
        env, spec = self.env, self.env.unwrapped.spec
        found = EnvDescription(spec.id if spec else None, env.single_observation_space, env.single_action_space)
        found = replace(found, mask_in_info=found.may_have_mask_in_info and masks.KEY in env.reset(seed=0)[1])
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

    def reset(self, seeds: Sequence[int]) -> Any:
        one_each = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        seed: Any = list(seeds) if one_each else seeds[0] >> 1  # native code may take a signed 32-bit seed
        _ = self.description  # its first use may reset the envs, so it must precede the seeded reset
        if isinstance(workers := self.env.unwrapped, AsyncVectorEnv):  # a worker can call only an attribute of its env
            workers.set_attr("seed_global_generators", [partial(seed_global_generators, each) for each in seeds])
            workers.call("seed_global_generators")
        return self._rows(*self.env.reset(seed=seed))

    def step(self, actions: Array) -> tuple[Step, Array]:
        """Step all envs. Return the `Step`, with `episodes` still empty, and a mask of the envs that were reset."""
        actions = records.unpack(self.description.action_space, actions)
        obs, reward, terminated, truncated, info = self.env.step(actions)
        obs = next_obs = self._rows(obs, info)
        reward, terminated, truncated = np.array(reward, float), np.array(terminated, bool), np.array(truncated, bool)
        over = self._games_over(terminated, truncated, info)
        if over.any():
            if self.mode is AutoresetMode.SAME_STEP:
                next_obs, final_masks = obs.copy(), info.get("final_info", {}).get(masks.KEY)
                for index in np.flatnonzero(over):
                    final_info = {} if final_masks is None else {masks.KEY: final_masks[index]}
                    try:
                        next_obs[index] = self.description.record(info["final_obs"][index], final_info, ended=True)
                    except Misfit as misfit:
                        misfit.row = int(index)
                        raise
            else:
                obs = next_obs.copy()
                obs[over] = self._rows(*self._restart(over, actions))[over]
        return Step(next_obs, reward, terminated, truncated, obs, {}), over

    def kill_workers(self) -> None:
        """Stop an `AsyncVectorEnv` that has lost a worker. Its `close` would wait for that worker's step for ever."""
        if isinstance(env := self.env.unwrapped, AsyncVectorEnv):
            for process in env.processes:
                process.kill()
                process.join()
            env.closed = True

    def _rows(self, obs: Any, info: dict[str, Any]) -> Array:
        description, count = self.description, self.env.num_envs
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
        return env.reset(options={"reset_mask": over.copy()})


class _AtariDriver(Driver):
    """Drives ale-py's C++ env, which with `life_loss_info` reports `terminated` at a lost life but does not reset."""

    def __init__(self, env: Vector) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise UsageError("AtariVectorEnv must step all of its envs together; leave its batch_size out")

    @property
    def keeps_in_step(self) -> bool:
        return self.env is self.env.unwrapped or super().keeps_in_step

    def reset(self, seeds: Sequence[int]) -> Any:
        seed: Any = np.array(seeds) >> 1
        _ = self.description
        return self._rows(*self._note(*self.env.reset(seed=seed)))

    def _games_over(self, terminated: Array, truncated: Array, info: dict[str, Any]) -> Array:
        lives, began = self._lives, self._began
        self._note(None, info)
        restarted: Array = self._began != began
        if self.mode is AutoresetMode.SAME_STEP:
            return restarted
        if restarted.any():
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
