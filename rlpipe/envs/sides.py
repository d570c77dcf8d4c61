"""The sides of a game: who plays together, whether they compete, and who has won."""

import re
from typing import cast

import numpy as np

from rlpipe.envs.episode import RETURN, Episode
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.envs.teams.description import TeamDescription
from rlpipe.envs.trial import random_actions
from rlpipe.utils.errors import UsageError

_STEPS, _EPISODES = 2000, 12  # of random play
_CORRELATION = 0.8  # of the sides' returns, above which they cooperate


class Sides:
    """Agents named as in `red_0`, `red_1`, `blue_0` form a side for each name. If all share one, each is a side."""

    def __init__(self, env: EnvDescription) -> None:
        if not env.multi_agent:
            raise UsageError(f"{env.name} has one agent, and so no opponents; they are for a PettingZoo env")
        self.env = cast(TeamDescription, env)
        names = [re.sub(r"_\d+$", "", str(agent)) for agent in self.env.agents]
        if len(set(names)) == 1:
            names = list(map(str, self.env.agents))
        order = list(dict.fromkeys(names))
        self.count = len(order)
        """The number of sides."""
        self.of_agent = np.array([order.index(name) for name in names])
        """The side of each of `env.agents`."""

    def means(self, values: Array) -> Array:
        """The mean over each side's agents, of values whose last axis has the agents."""
        return np.stack([values[..., self.of_agent == side].mean(-1) for side in range(self.count)], -1)

    def result(self, episode: Episode, side: int) -> tuple[float, float]:
        """A side's return in an episode, and its lead over the best of the other sides."""
        returns = self.means(np.array([episode.info.get(f"{RETURN}{agent}", 0.0) for agent in self.env.agents]))
        return float(returns[side]), float(returns[side] - np.delete(returns, side).max())


def is_competitive(envs: EnvManager, is_likely: bool) -> bool | None:
    """Judge by the sides' returns in random play, or return None if it has no reward.

    If competition `is_likely`, as between players who take turns, sides compete unless their returns rise and fall
    together. Otherwise they compete only if their returns cancel.
    """
    sides = Sides(envs.description)
    if sides.count == 1:
        return False
    returns = sides.means(_random_returns(envs))
    if not returns.any():
        return None
    if not is_likely:
        return bool(np.square(returns.sum(1)).sum() < 0.25 * np.square(returns).sum())
    if not np.ptp(returns, axis=1).any():
        return False
    own = returns.var(0).sum()
    return bool(returns.sum(1).var() - own <= _CORRELATION * (sides.count - 1) * own)


def _random_returns(envs: EnvManager) -> Array:
    """`[episodes, agents]` from one env. Nothing is played in one whose actions have effects outside it."""
    returns = [np.zeros(envs.description.streams)]
    if not all(envs.ask_runners("is_replayable") or ()):
        return np.array(returns)
    rng, obs = np.random.default_rng(0), envs.reset(range(envs.num_envs))
    for _ in range(_STEPS):
        step = envs.step(random_actions(envs, obs, rng))
        obs = step.obs
        returns[-1] += step.reward[: len(returns[-1])]
        if 0 in step.episodes:
            returns.append(np.zeros_like(returns[-1]))
            if len(returns) > _EPISODES and np.any(returns):
                break
    return np.array(returns[:-1] or returns)
