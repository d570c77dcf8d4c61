"""Playing one env episode after episode. Every manager that holds single envs does so through this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from rlpipe.envs.adapter import EnvAdapter

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]


class Episode(NamedTuple):
    """A finished episode. For Atari it is a whole game, with its unclipped score."""

    score: float
    length: int


@dataclass(slots=True)
class Score:
    """A game so far. An env that reshapes its rewards or its episodes keeps one as `game`, to report the truth."""

    total: float = 0.0
    length: int = 0
    goes_on: bool = False
    """The episode that has just ended was only a life, and the next unseeded `reset` continues the game."""


class Player:
    def __init__(self, factory: EnvFactory) -> None:
        env = factory()
        adapter = env if isinstance(env, EnvAdapter) else EnvAdapter(env)
        self.env, self.description = adapter.env, adapter.description
        game = getattr(self.env.unwrapped, "game", None)
        self._game = game if isinstance(game, Score) else None
        self._score, self._length = 0.0, 0

    @property
    def between_lives(self) -> bool:
        """Whether an unseeded `reset` now would carry on with the same game, rather than be a real one."""
        return self._game is not None and self._game.goes_on

    def reset(self, seed: int | None = None) -> Any:
        self._score, self._length = 0.0, 0
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, bool]:
        """Step once. If the last item is true, the caller copies the observation and calls `finished`, then `reset`."""
        obs, reward, terminated, truncated, _ = self.env.step(action)
        reward = float(reward)
        self._score += reward
        self._length += 1
        return obs, reward, terminated, truncated, terminated or truncated

    def finished(self) -> Episode | None:
        """What to report of the episode that has just ended: nothing, if it was only a life."""
        if self._game is None:
            return Episode(self._score, self._length)
        return None if self._game.goes_on else Episode(self._game.total, self._game.length)
