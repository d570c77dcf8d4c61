"""Names of `rlpipe.envs` that exist for DI-engine's scripts."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium

from rlpipe.envs.adapter import EnvAdapter
from rlpipe.envs.legacy import LegacyEnv, is_legacy
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.runner import EnvFactory
from rlpipe.envs.managers.serial import SerialEnvManager
from rlpipe.envs.managers.subprocess import SubprocessEnvManager
from rlpipe.utils.errors import UsageError

DingEnvWrapper = EnvAdapter
BaseEnvManagerV2 = SerialEnvManager
SubprocessEnvManagerV2 = SubprocessEnvManager


def EnvSupervisor(type_: str = "process", env_fn: Sequence[EnvFactory] = (), **settings: Any) -> EnvManager:
    """Make a `SubprocessEnvManager`, or a `SerialEnvManager` for `ChildType.THREAD`, under DI-engine's name.

    `env_fn` has a factory for each env, and `settings` takes the keys of `env.manager`.
    """
    if type_ not in ("process", "thread"):
        raise UsageError(f"type_ is {type_!r}; give ChildType.PROCESS or ChildType.THREAD, and the envs as env_fn=")
    return (SubprocessEnvManager if type_ == "process" else SerialEnvManager)(env_fn, settings)


class EvalEpisodeReturnWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds the episode return to the last step's `info`, as `eval_episode_return`. Evaluation does not need it."""

    def __init__(self, env: Any) -> None:
        super().__init__(LegacyEnv(env) if is_legacy(env) else env)
        self._return = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env and the running return."""
        self._return = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and add `eval_episode_return` to `info` if the episode ends."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        if terminated or truncated:
            info = {**info, "eval_episode_return": self._return}
        return obs, reward, terminated, truncated, info
