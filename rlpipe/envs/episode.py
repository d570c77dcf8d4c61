"""What is reported of a finished episode."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from rlpipe.utils.arrays import register

RETURN = "return/"
"""The prefix of the keys in an episode's `info` that hold a part of its return, such as one agent's."""


class Episode(NamedTuple):
    """A finished episode. For Atari it is a whole game, with its unclipped score."""

    score: float
    """The undiscounted return."""
    length: int
    """The number of env steps."""
    info: Mapping[str, float]
    """Each of `env.info_keys` reduced over the episode, and `is_success` if its last info had that."""


register(Episode, "Episode", list, Episode._make)


@dataclass(slots=True)
class Score:
    """The raw score and length of a game so far. An env that clips rewards or splits episodes keeps one as `game`."""

    total: float = 0.0
    length: int = 0
    goes_on: bool = False
    """Whether the last episode ended at a lost life, so that the next unseeded `reset` continues the game."""


def episodes_of(scores: Any, lengths: Any) -> list[Episode]:
    """Make episodes with no info from two arrays. Thousands may end in a step, so the loop runs in C."""
    infos = map(dict[str, float].copy, repeat({}, len(scores)))
    fields = zip(scores.tolist(), lengths.tolist(), infos, strict=True)
    return list(map(tuple.__new__, repeat(Episode), fields))


def info_values(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    """Each key's value in every episode that has it."""
    values: dict[str, list[float]] = {}
    for episode in filter(attrgetter("info"), episodes):
        for key, value in episode.info.items():
            values.setdefault(key, []).append(value)
    return values


def mean_info(episodes: Iterable[Episode]) -> dict[str, float]:
    """Each key's mean over the episodes that have it."""
    return {key: sum(values) / len(values) for key, values in info_values(episodes).items()}


def metric_name(source: str, key: str) -> str:
    """The metric for a key of episodes' `info`, such as `episode_info/cost` or `eval_return/agent_0`."""
    return f"{source}_{key}" if key.startswith(RETURN) else f"{source}_info/{key}"
