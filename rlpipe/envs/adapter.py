"""Adapt a single env to the Gymnasium API."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import gymnasium

from rlpipe.envs.games.aec import GameEnv, is_turn_based
from rlpipe.envs.guards import no_exit
from rlpipe.envs.images import space_before_scaling
from rlpipe.envs.legacy import LegacyEnv, is_legacy
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.observations import with_keys
from rlpipe.envs.teams.parallel import TeamEnv, is_multi_agent
from rlpipe.utils.errors import UsageError


class EnvAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Wraps a Gymnasium, legacy `gym` or PettingZoo env, and checks that rlpipe supports its spaces.

    Env managers add this wrapper to any env that lacks it. `obs_keys` are the parts of a Dict that the policy sees.
    `cfg` is DI-engine's argument, whose `env_wrapper` may list functions that wrap the env first.
    """

    def __init__(
        self, env: Any, cfg: Mapping[str, Any] | None = None, *, obs_keys: Sequence[str] | None = None
    ) -> None:
        cfg = cfg or {}
        if cfg.get("rew_clip"):  # its other keys change nothing here, where actions are always scaled
            raise UsageError("cfg has rew_clip, which is not applied; wrap the env in gymnasium.wrappers.ClipReward")
        wrappers = cfg.get("env_wrapper") or []
        if wrappers == "default":
            wrappers = []
        if isinstance(wrappers, str) or not all(map(callable, wrappers)):
            raise UsageError(f"env_wrapper is {wrappers!r}; give a list of functions from an env to an env")
        for wrap in wrappers:
            env = wrap(env)
        if is_legacy(env):
            env = LegacyEnv(env)
        elif not isinstance(env, gymnasium.Env) and is_multi_agent(env):
            env = GameEnv(env, obs_keys) if is_turn_based(env) else TeamEnv(env, obs_keys)
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f"Expected a gymnasium.Env, such as gymnasium.make('CartPole-v1') returns, not {env!r}")
        super().__init__(env)
        spec = env.unwrapped.spec
        if missing := [name for name in ("observation_space", "action_space") if not hasattr(env, name)]:
            raise UsageError(f"{env} has no {missing[0]}; set it in the env's __init__")
        self._team = env.unwrapped if isinstance(env.unwrapped, TeamEnv | GameEnv) else None
        if self._team:
            self.description: EnvDescription = self._team.team
        else:
            seen = with_keys(env.observation_space, obs_keys)
            self.description = EnvDescription(spec.id if spec else None, seen, env.action_space)
            self.description.unscaled_space = space_before_scaling(env, obs_keys)
        _ = self.description.observations, self.description.masked  # refuse an unsupported space now

    @property
    def identity(self) -> int:
        """The id of the innermost env, by which a manager notices that it was given one env twice."""
        return id(self._team.env if self._team else self.env.unwrapped)

    def adopt(self, description: EnvDescription) -> None:
        """Give observations as a manager's variant of `description` has them."""
        if self._team:
            self._team.team = cast(Any, description)

    def episode_info(self) -> dict[str, float]:
        """The episode's values so far for `description.episode_keys`."""
        return self._team.returns_by_agent if self._team else {}

    def close(self) -> None:
        """Close the env. A `sys.exit` inside it becomes a `RunError`."""
        with no_exit(f"While closing, {self.description.name}"):
            super().close()
