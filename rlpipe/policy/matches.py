"""Matches: games of one player against others, with the sides taken in turn."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlpipe.data.batch import Batch
from rlpipe.envs.episode import RETURN, Episode
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.step import EnvsRestarted
from rlpipe.envs.sides import Sides
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.envs.spaces.records import Array
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.functions import RawPolicy
from rlpipe.policy.players import Player, take_turns
from rlpipe.utils.errors import RunError, UsageError

OUTCOMES = "wins", "draws", "losses"
LEAD = "lead"
_TRIAL_STEPS = 10


def play_matches(
    player: Player,
    opponents: Sequence[Player],
    envs: EnvManager,
    count: int,
    seed: int | np.random.SeedSequence = 0,
    max_steps: int = 100_000,
) -> list[Episode]:
    """Play `count` games, shared equally among the sides and the opponents. An opponent takes all other sides.

    A game's score is the return of `player`'s side. Its `info` has that side's `lead` over the best other one, and a 1
    in one of `wins`, `draws` and `losses`. With no opponents, the player takes every side, and gets their mean.
    """
    sides = Sides(envs.description)
    seeds = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    if not opponents or sides.count == 1:
        return _play(_Match(sides, [player], np.zeros_like(sides.of_agent)), envs, count, seeds, max_steps)
    pairings = [(opponent, side) for opponent in opponents for side in range(sides.count)]
    shares = np.bincount(np.arange(count) % len(pairings))
    games = []
    for (opponent, side), share, own_seeds in zip(pairings, shares, seeds.spawn(len(shares)), strict=False):
        match = _Match(sides, [player, opponent], (sides.of_agent != side).astype(int))
        for episode in _play(match, envs, int(share), own_seeds, max_steps):
            score, lead = sides.result(episode, side)
            outcomes = dict(zip(OUTCOMES, map(float, (lead > 0, lead == 0, lead < 0)), strict=True))
            if len(opponents) > 1:
                outcomes |= {f"{name}/{opponent.name}": value for name, value in outcomes.items()}
            own = {f"{RETURN}{x}" for x, its in zip(sides.env.agents, sides.of_agent, strict=True) if its == side}
            info = {key: value for key, value in episode.info.items() if key in own or not key.startswith(RETURN)}
            games.append(Episode(score, episode.length, {**outcomes, LEAD: lead, **info}))
    return games


def try_out(players: Sequence[Player], envs: EnvManager) -> None:
    """Have each player take every seat for a few moves, so that a faulty one is refused before a run starts."""
    sides = Sides(envs.description)
    for player in players:
        player.seed(np.random.SeedSequence(0))
        match = _Match(sides, [player], np.zeros_like(sides.of_agent))
        envs.reset(range(envs.num_envs))
        try:
            for _ in range(_TRIAL_STEPS):
                with suppress(EnvsRestarted):
                    envs.step_raw(match.actions(sides.env, envs.raw_obs))
        except RunError as error:
            raise UsageError(str(error)) from error


class _Match(RawPolicy):
    """Seats players at every env. `seated` has the index of each agent's player."""

    def __init__(self, sides: Sides, players: list[Player], seated: Array) -> None:
        self._env, self.players, self._seated = sides.env, players, seated
        self._rng = np.random.default_rng(0)

    def actions(self, env: EnvDescription, observations: Array) -> Array:
        inputs = Batch(env.inputs(env.encode(observations)))
        actions: Any = env.actions.sample(len(observations) * env.streams, self._rng)  # for those who wait
        take_turns(self.players, np.tile(self._seated, len(observations)), self._env, observations, inputs, actions)
        return env.actions.decode(actions)


def _play(match: _Match, envs: EnvManager, count: int, seeds: np.random.SeedSequence, max_steps: int) -> list[Episode]:
    for_envs, *for_players = seeds.spawn(1 + len(match.players))
    for player, own in zip(match.players, for_players, strict=True):
        player.seed(own)
    return play_episodes(match, envs, count, for_envs, max_steps)
