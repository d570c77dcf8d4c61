"""What is reported of a finished episode."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from rlpipe.utils.arrays import register


class Episode(NamedTuple):
    """The return and length of a finished episode. For Atari it is a whole game, with its unclipped score."""

    score: float
    length: int

    @property
    def info(self) -> Mapping[str, float]:
        """Each of `env.info_keys` reduced over the episode, and `is_success` if its last info had that."""
        info: Mapping[str, float] = getattr(self, "_info", {})
        return info


class EpisodeWithInfo(Episode):
    """An `Episode` with `info`. It stays a 2-tuple, since programs unpack episodes."""

    _info: Mapping[str, float]

    @classmethod
    def of(cls, score: float, length: int, info: Mapping[str, float]) -> Episode:
        if not info:
            return Episode(score, length)
        episode = cls(score, length)
        episode._info = info
        return episode


register(Episode, "Episode", list, Episode._make)
register(EpisodeWithInfo, "EpisodeWithInfo", lambda x: [*x, x.info], lambda parts: EpisodeWithInfo.of(*parts))


def episodes_of(scores: Any, lengths: Any) -> list[Episode]:
    """Episodes from two arrays, with no Python run for each."""
    return list(map(tuple.__new__, repeat(Episode), zip(scores.tolist(), lengths.tolist(), strict=True)))


def info_values(episodes: Iterable[Episode]) -> dict[str, list[float]]:
    """Each key's value in every episode that has it."""
    values: dict[str, list[float]] = {}
    for episode in filter(partial(type.__instancecheck__, EpisodeWithInfo), episodes):  # no Python runs for the others
        for key, value in episode.info.items():
            values.setdefault(key, []).append(value)
    return values


def mean_info(episodes: Iterable[Episode]) -> dict[str, float]:
    return {key: sum(values) / len(values) for key, values in info_values(episodes).items()}
