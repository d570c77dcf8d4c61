"""Check that a log's rows follow each other, as they must if next observations are taken from the next row."""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlpipe.data.datasets.base import Dataset
from rlpipe.data.datasets.columns import IGNORE, plain_name

Flags = NDArray[np.bool_]

# These match plain names. An id changes, and a flag is set, only at an episode's edge.
_TIMES = r"t|(time|env|episode|global)?step(id|idx|index)?|frame(id|idx|index)|time|timestamp|date|datetime"
_IDS = r"(ep|episode|traj|trajectory|rollout|run|trial|session|env|agent|worker)(id|idx|index|num|number|no)?"
_STARTS = r"(is)?(first|(episode)?starts?)"
_ENDS = r"(is)?(last|done|(episode)?(end|ends|done))"


def is_id(name: str) -> bool:
    return bool(re.fullmatch(_IDS, plain_name(name)))


def check_order(dataset: Dataset, stored: Mapping[str, Any], unread: Collection[str], ends: Flags) -> None:
    """Raise if an unread column, such as `step` or `env_id`, shows a break between two rows that `ends` does not."""
    for name in unread:
        plain = plain_name(name)
        if not any(re.fullmatch(pattern, plain) for pattern in (_TIMES, _IDS, _STARTS, _ENDS)):
            continue
        if stored[name].shape != ends.shape or stored[name].dtype.hasobject:
            continue
        values = stored[name][0 : len(ends)]
        breaks, problem = _breaks(plain, _parsed(values))
        if (faults := breaks & ~ends[:-1]).any():
            before = int(faults.argmax())
            row = before if re.fullmatch(_ENDS, plain) else before + 1
            fix = f"If it says nothing about the order, add it to policy.dataset_columns.{IGNORE}"
            dataset.fail(name, row, f"{values[row]!s:.60}, {problem}. {fix}")


def check_episodes(dataset: Dataset, flagged: Flags, last_rows: Flags) -> None:
    """Raise if an episode goes on after a flag has ended it. One more row may hold its final observation."""
    holds_final_obs = last_rows & ~flagged
    if (faults := (flagged & ~last_rows)[:-1] & ~holds_final_obs[1:]).any():
        dataset.fail(
            "episodes",
            int(faults.argmax()) + 1,
            "the episode that the row before has ended; sort each episode by time and remove the rows after its end, "
            "or set policy.dataset_columns.episodes to null",
        )


def _breaks(plain: str, values: NDArray[Any]) -> tuple[Flags, str]:
    """Return where a column shows a break between a row and the next, and the error for a break within an episode."""
    before, after = values[:-1], values[1:]
    if re.fullmatch(_IDS, plain):
        is_missing = (before != before) & (after != after)  # NaN
        return (before != after) & ~is_missing, (
            "unlike the row before, which ends no episode; sort the rows by it and then by time, "
            "and name it in policy.dataset_columns.episodes"
        )
    if re.fullmatch(_TIMES, plain) and values.dtype.kind in "fM":
        return after < before, (
            "which is earlier than the row before, in the same episode; sort the rows by episode and then by time, "
            "and mark each episode's end"
        )
    if values.dtype.kind != "f" or not np.isin(values, (0, 1)).all():
        return np.zeros(len(before), bool), ""
    if re.fullmatch(_STARTS, plain):
        return after == 1, "but the row before ends no episode; add a column episode"
    return before == 1, "but no column that is read ends an episode there; name it in policy.dataset_columns.dones"


def _parsed(values: NDArray[Any]) -> NDArray[Any]:
    """Return numbers as floats, and text that is all numbers, flags or ISO dates as such."""
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    if values.dtype.kind == "U":
        with suppress(ValueError):
            return np.char.replace(values, ",", ".").astype(np.float64)
        if np.isin(text := np.char.lower(values), ("true", "false")).all():
            return np.asarray(text == "true", np.float64)
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # that time zones are converted to UTC
            return values.astype("datetime64[us]")
    return values
