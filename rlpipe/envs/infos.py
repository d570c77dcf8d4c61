"""Numbers from an env's `info`: read at each step, and reduced over each episode."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from rlpipe.envs.episode import Episode
from rlpipe.envs.spaces.records import Array
from rlpipe.utils.errors import UsageError

Reduction = Literal["sum", "mean", "max", "min", "last", "cost"]
"""`cost` is a sum that has a limit, so a value of NaN is an error rather than left out."""
Columns = dict[str, Any]
"""For each key, its value in each env's info. NaN stands for an info without it."""

SUCCESS = "is_success"

_FOLDED_AS: dict[Reduction, Reduction] = {"mean": "sum", "cost": "sum"}
_FOLDS: dict[str, Callable[[Array, Array], Array]] = {
    "sum": lambda total, value: np.nan_to_num(total, posinf=np.inf, neginf=-np.inf) + value,
    "max": np.fmax,
    "min": np.fmin,
    "last": lambda total, value: value,
}
_OVER_STEPS: dict[str, Callable[[Array], Array]] = {
    "sum": lambda values: np.nansum(values, 0, float),
    "max": np.fmax.reduce,
    "min": np.fmin.reduce,
    "last": lambda values: values[-1 - np.isnan(values[::-1]).argmin(0), np.arange(values.shape[1])],
}


def read_infos(infos: Sequence[Mapping[str, Any]], keys: Mapping[str, Reduction], any_ended: bool) -> Columns:
    """Read `keys` from the infos of single envs, as one array per key."""
    columns = {key: np.array([_number(key, info.get(key)) for info in infos]) for key in keys}
    for key in (key for key, how in keys.items() if how == "cost"):
        for index in np.flatnonzero(~np.isfinite(columns[key])).tolist():
            if infos[index].get(key) is not None:
                raise UsageError(f"The cost info[{key!r}] is {infos[index][key]}, so no limit can be kept; fix the env")
    if any_ended and SUCCESS not in columns and any(SUCCESS in info for info in filter(None, infos)):
        with suppress(UsageError):  # it is not in `info_keys`, so it need not be a number
            columns |= read_infos(infos, {SUCCESS: "last"}, False)
    return columns


def read_batched(
    info: Mapping[str, Any], keys: Iterable[str], over: Any, like: Callable[[Any], Any], where: Callable[..., Any]
) -> Columns:
    """Read `keys` from a vector env's info, in NumPy or torch. `over` flags the envs whose episode has ended."""
    final = info["final_info"] if isinstance(info.get("final_info"), Mapping) else None

    def column(source: Mapping[str, Any], key: str) -> Any:
        blank = where(over, np.nan, np.nan)
        if source.get(key) is None:
            return blank
        try:
            values = like(source[key]).reshape(-1) + where(over, 0.0, 0.0)
        except (TypeError, ValueError, RuntimeError):
            raise _not_a_number(key, source[key], "one number for each env") from None
        return where(like(source[f"_{key}"]) != 0, values, blank) if f"_{key}" in source else values

    def read(key: str) -> Any:
        return column(info, key) if final is None else where(over, column(final, key), column(info, key))

    columns = {key: read(key) for key in keys}
    if SUCCESS not in columns and (SUCCESS in info or SUCCESS in (final or ())):
        with suppress(UsageError):  # it is not in `info_keys`, so it need not be a number
            columns[SUCCESS] = read(SUCCESS)
    return columns


def join_columns(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """Concatenate the info columns of consecutive groups of envs."""
    keys = dict.fromkeys(key for part in parts for key in part)
    blanks = [np.full(size, np.nan) for size in sizes]
    return {key: np.concatenate([x.get(key, blank) for x, blank in zip(parts, blanks, strict=True)]) for key in keys}


class Tally:
    """Reduces each key over each env's episode. Steps without the key are left out."""

    def __init__(self, reductions: Mapping[str, Reduction], count: int) -> None:
        self.reductions = dict(reductions)
        self.totals = {key: np.full(count, np.nan) for key in reductions}
        self.counts = {key: np.zeros(count) for key in reductions}

    def add(self, columns: Columns, episodes: Mapping[int, Episode]) -> dict[int, Episode]:
        """Count one step, and return the episodes that it ended with their `info`."""
        for key, how in self.reductions.items():
            given, total = ~np.isnan(columns[key]), self.totals[key]
            np.copyto(total, _FOLDS[_FOLDED_AS.get(how, how)](total, columns[key]), where=given)
            self.counts[key] += given
        finished = {index: self._finish(index, episode, columns) for index, episode in episodes.items()}
        self.clear(list(episodes))
        return finished

    def add_steps(self, columns: Columns, turns: Array, indices: Array, episodes: list[Episode]) -> list[Episode]:
        """Like `add` for `[steps, envs]` columns. Each of the `episodes` ended at that turn, in that env."""
        finished: list[Episode] = []
        start, steps = 0, len(next(iter(columns.values())))
        for stop in np.unique([*turns + 1, steps]).tolist():
            for key, how in self.reductions.items():
                self._fold(key, how, columns[key][start : stop - 1])
            ending = slice(len(finished), np.searchsorted(turns, stop))
            by_env = dict(zip(indices[ending].tolist(), episodes[ending], strict=True))
            finished += self.add({key: each[stop - 1].astype(float) for key, each in columns.items()}, by_env).values()
            start = stop
        return finished

    def clear(self, indices: list[int]) -> None:
        if not indices:
            return
        for key in self.reductions:
            self.totals[key][indices], self.counts[key][indices] = np.nan, 0

    def info_of(self, index: int) -> dict[str, float]:
        """The reduced info of env `index`'s episode so far. A key with no values is omitted, except that a sum is 0."""
        info = {}
        for key, how in self.reductions.items():
            if count := self.counts[key][index]:
                info[key] = float(self.totals[key][index] / (count if how == "mean" else 1))
            elif how in ("sum", "cost"):
                info[key] = 0.0
        return info

    def _fold(self, key: str, how: Reduction, values: Array) -> None:
        """Count `[steps, envs]` values of steps that end no episode."""
        if len(values):
            given, total, how = ~np.isnan(values), self.totals[key], _FOLDED_AS.get(how, how)
            np.copyto(total, _FOLDS[how](total, _OVER_STEPS[how](values)), where=given.any(0))
            self.counts[key] += given.sum(0)

    def _finish(self, index: int, episode: Episode, columns: Columns) -> Episode:
        info = {**episode.info, **self.info_of(index)}
        if SUCCESS in columns and SUCCESS not in self.reductions and not np.isnan(columns[SUCCESS][index]):
            info[SUCCESS] = float(columns[SUCCESS][index])
        return episode._replace(info=info)


def _number(key: str, value: Any) -> float:
    if value is None:
        return np.nan
    try:
        return float((value if hasattr(value, "item") else np.asarray(value)).item() + 0)  # adding 0 refuses text
    except (TypeError, ValueError, RuntimeError):
        raise _not_a_number(key, value, "one number") from None


def _not_a_number(key: str, value: Any, needed: str) -> UsageError:
    return UsageError(f"env.info_keys names {key!r}, but info[{key!r}] is {value!r:.80}; it should be {needed}")
