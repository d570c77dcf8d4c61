"""Sums over an iteration's finished episodes, in a form that DDP ranks can add up."""

from collections.abc import Sequence
from operator import attrgetter

from rlpipe.envs.episode import Episode, info_values, metric_name
from rlpipe.envs.infos import SUCCESS
from rlpipe.framework.session.setup import Setup


class EpisodeSums:
    """Turns episodes into a list with a total and a count for each metric. The list is as long on every rank."""

    def __init__(self, setup: Setup) -> None:
        of_the_env = setup.description.episode_keys if setup.description else ()
        self._keys = list(dict.fromkeys([*setup.cfg.env.info_keys, SUCCESS, *of_the_env]))
        self._names = ["episode_return", "episode_length", *(metric_name("episode", key) for key in self._keys)]
        self._zeros = [0.0] * 2 * len(self._names)

    def of(self, episodes: Sequence[Episode]) -> list[float]:
        if not episodes:
            return self._zeros
        sums: list[float] = []
        for field in ("score", "length"):
            sums += sum(map(attrgetter(field), episodes)), len(episodes)
        infos = info_values(episodes)
        for key in self._keys:
            sums += sum(infos.get(key, ())), len(infos.get(key, ()))
        return sums

    def named(self, sums: Sequence[float]) -> dict[str, tuple[float, float]]:
        """Each metric's total and count, where any episode had it."""
        if not sums[1]:
            return {}
        pairs = zip(self._names, sums[::2], sums[1::2], strict=True)
        return {name: (total, count) for name, total, count in pairs if count}
