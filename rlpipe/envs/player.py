"""Playing one env episode after episode. Every manager that holds single envs does so through this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from rlpipe.envs.adapter import EnvAdapter

EnvFactory = Callable[[], gymnasium.Env[Any, Any]]

MAX_HISTORY = 100_000
"""Steps. A longer episode is not replayed on resume."""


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
        self._origin: int | Mapping[str, Any] = 0  # of the last real reset: its seed, or the random state before it
        self._actions: list[Any] = []

    @property
    def between_lives(self) -> bool:
        """Whether an unseeded `reset` now would carry on with the same game, rather than be a real one."""
        return self._game is not None and self._game.goes_on

    def reset(self, seed: int | None = None) -> Any:
        self._score, self._length = 0.0, 0
        if seed is not None or not self.between_lives:
            self._origin, self._actions = self._random.state if seed is None else seed, []
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, bool]:
        """Step once. If the last item is true, the caller copies the observation and calls `finished`, then `reset`."""
        if len(self._actions) <= MAX_HISTORY:
            self._actions.append(action.copy() if type(action) is np.ndarray else action)  # an env may change it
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

    def history(self) -> dict[str, Any] | None:
        """What `replay` needs, or None if there is too much of it."""
        if len(self._actions) > MAX_HISTORY:
            return None
        return {"origin": self._origin, "actions": np.array(self._actions), "outcome": self._outcome()}

    def replay(self, history: dict[str, Any]) -> Any:
        """Play a history again, and return the last observation, or None if it has gone differently."""
        if isinstance(history["origin"], int):
            obs = self.reset(history["origin"])
        else:
            self._random.state = history["origin"]
            obs = self.reset()
        for action in history["actions"]:
            obs, *_, over = self.step(action)
            if over and not self.between_lives:
                return None
            obs = self.reset() if over else obs
        return obs if self._outcome() == history["outcome"] else None

    @property
    def _random(self) -> np.random.BitGenerator:
        return self.env.unwrapped.np_random.bit_generator

    def _outcome(self) -> str:
        return repr((self._score, self._length, self._random.state))
