"""Adapt a `gymnasium.Env` that steps a whole batch of tensors to the vector API."""

import threading
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rlpipe.envs.infos import SUCCESS
from rlpipe.utils.errors import UsageError


class Simulator(VectorEnv[Any, Any, Any]):
    """A batched env as a vector env. Two managers may take turns with it, so it counts its resets."""

    autoreset_mode: AutoresetMode
    default_obs_keys: Sequence[str] | None = None
    """What the policy sees if `env.obs_keys` is not set."""

    def __init__(self, env: Any) -> None:
        self.env, self.spec, self.num_envs = env, env.unwrapped.spec, int(env.unwrapped.num_envs)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = env.get_wrapper_attr("single_observation_space")
        self.single_action_space = env.get_wrapper_attr("single_action_space")
        self.is_kept = False
        """Whether it outlives its manager, whose `close` then leaves it open."""
        self.full_resets = 0
        self._steps_since_reset = 0
        self._finished: Any = None  # which envs have ended an episode since the last full reset

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.full_resets += 1
        self._steps_since_reset, self._finished = 0, None
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        over = terminated | truncated
        self._steps_since_reset += 1
        self._finished = over if self._finished is None else self._finished | over
        return obs, reward, terminated, truncated, info

    def has_run_its_course(self, max_steps: int) -> bool:
        """Whether no env is still within the first `max_steps` of the episode that the last full reset began."""
        return self._finished is None or self._steps_since_reset >= max_steps or bool(self._finished.all())

    def close(self, **kwargs: Any) -> None:
        if not (self.is_kept or self.closed):
            self.closed = True
            self.env.close()


class IsaacLab(Simulator):
    """Isaac Lab's envs reset in the step that ends an episode. A process can make only one, even after `close`."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        if hasattr(env.unwrapped, "possible_agents"):
            raise UsageError("Isaac Lab's multi-agent envs are not supported; choose a task with one agent")
        super().__init__(env)
        groups = self.single_observation_space
        if isinstance(groups, spaces.Dict) and "policy" in groups.spaces:
            self.default_obs_keys = ["policy"]  # the other groups are privileged, and a robot would lack them
        self._takes_column = isinstance(self.single_action_space, spaces.Discrete) and _is_from(env, "isaaclab")
        self._thread = threading.current_thread()

    def step(self, actions: Any) -> Any:
        if threading.current_thread() is not self._thread:
            raise UsageError("Isaac Lab runs only on the thread that made it; turn async_mode off")
        return super().step(actions[:, None] if self._takes_column else actions)


class ManiSkill(Simulator):
    """ManiSkill's envs never reset by themselves, and take the indices of a partial reset as `env_idx`."""

    autoreset_mode = AutoresetMode.DISABLED

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options is None:
            return super().reset(seed=seed)
        return self.env.reset(options={"env_idx": options["reset_mask"].nonzero()[:, 0]})

    def step(self, actions: Any) -> Any:
        *outcome, info = super().step(actions)
        return *outcome, {SUCCESS: info["success"], **info} if "success" in info else info


def adapter_for(env: object) -> type[Simulator] | None:
    """The adapter of a batched `gymnasium.Env`. None for a single env, a vector env, or anything else."""
    if not isinstance(env, gymnasium.Env) or isinstance(env.unwrapped, VectorEnv):
        return None
    if _is_from(env, "mani_skill"):  # its CPUGymWrapper makes a single env
        is_batched = env.observation_space != env.get_wrapper_attr("single_observation_space")
        return ManiSkill if is_batched else None
    return IsaacLab if getattr(env.unwrapped, "is_vector_env", False) or _is_from(env, "isaaclab") else None


def _is_from(env: Any, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(env.unwrapped).__mro__)
