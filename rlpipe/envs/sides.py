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

_STEPS, _PAID_STEPS = 500, 30  # of random play; it ends early once this many had a reward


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


def is_competitive(envs: EnvManager) -> bool:
    """Judge by the rewards of random play: the spread of the sides' sum, over the sum of their own spreads.

    That is 0 if one side's gain is another's loss, 1 for independent rewards, and 2 or more for a shared one. Players
    who take turns compete unless their rewards go together. Agents that act at once do so only if theirs cancel.
    """
    sides = Sides(envs.description)
    if sides.count == 1:
        return False
    rewards = sides.means(_random_rewards(envs))
    if sides.env.turn_based:
        return bool(rewards.sum(1).var() <= 1.5 * rewards.var(0).sum())
    return bool(np.square(rewards.sum(1)).sum() < 0.25 * np.square(rewards).sum())


def _random_rewards(envs: EnvManager) -> Array:
    """`[steps, agents]` from one env. Nothing is played in one whose actions have effects outside it."""
    if not all(envs.ask_runners("is_replayable") or ()):
        return np.zeros((1, envs.num_streams))
    rng, obs, paid = np.random.default_rng(0), envs.reset([0]), 0
    rewards: list[Array] = []
    while len(rewards) < _STEPS and paid < _PAID_STEPS:
        step = envs.step(random_actions(envs, obs, rng))
        obs, paid = step.obs, paid + bool(step.reward.any())
        rewards.append(step.reward)
    return np.array(rewards, float)
