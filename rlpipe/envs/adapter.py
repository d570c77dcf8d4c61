"""One env, behind the Gymnasium API."""

from typing import Any

import gymnasium

from rlpipe.envs.description import EnvDescription
from rlpipe.utils.errors import UsageError


class EnvAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Checks that an env is one that rlpipe can train on. Managers add it to an env that comes without."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f"Expected a gymnasium.Env, such as gymnasium.make('CartPole-v1') returns, not {env!r}")
        super().__init__(env)
        spec = env.unwrapped.spec
        self.description = EnvDescription(spec.id if spec else None, env.observation_space, env.action_space)
        _ = self.description.observations, self.description.actions  # refuse an unsupported space now
