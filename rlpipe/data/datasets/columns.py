"""Find which of a dataset's stored columns hold the observations, the actions and the rest."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from rlpipe.data.datasets.base import MASKS, NEXT_MASKS, listed
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import folded
from rlpipe.utils.spelling import nearest

Layout = Literal["auto", "d4rl"]
Names = Mapping[str, str | list[str] | None]
"""The value of `policy.dataset_columns`: by our name, a stored column, several that form a vector, or None for none."""
Found = dict[str, str | list[str]]
"""By our path, such as `observations/image`, the stored column or the several that form a vector."""

IGNORE = "ignore"
"""The key of `policy.dataset_columns` for stored columns to treat as absent."""

_SPELLINGS = {
    "observations": "observations observation obs states state",
    "actions": "actions action act",
    "rewards": "rewards reward rew",
    "terminals": "terminals terminated terminations terminal termination terminateds",
    "timeouts": "timeouts truncated truncations timeout truncation truncateds",
    "dones": "dones done is_done",
    "episodes": "episodes episode episode_id episode_index eps_id",
    "next_observations": "next_observations next_observation next_obs obs_next new_obs next_states next_state",
    MASKS: f"{MASKS} info/action_mask action_masks action_mask",
    NEXT_MASKS: f"{NEXT_MASKS} next_info/action_mask next_action_masks next_action_mask",
}
"""What each column is usually called. If a dataset has several of these names, the first is read."""
_D4RL = {name: name for name in _SPELLINGS if name not in ("dones", "episodes")}
_D4RL |= {"terminals": "terminals terminated terminations", "timeouts": "timeouts truncated truncations"}
_RESEMBLANCES = {
    "terminals": "terminal|terminat",
    "timeouts": "trunc|timeout|timelimit",
    "next_observations": "next.*(obs|state)|^new(obs|state)|(obs|state).*(next|prime)|^obs2$",
}
"""Without these optional columns, episodes would be misread. So one that only resembles them is not passed over."""


def our_name(name: str) -> str:
    """Our name for a key of `policy.dataset_columns`, which may have any usual spelling and may name a part."""
    if name == IGNORE:
        return name
    for ours, spellings in _SPELLINGS.items():
        for spelling in spellings.split():
            if name == spelling or name.startswith(f"{spelling}/"):
                return ours + name.removeprefix(spelling)
    raise ValueError(f"{name} is not a column that is read; those are {', '.join(_SPELLINGS)}")


def is_known(name: str, given: Names) -> bool:
    """Whether a stored column of this name could be read."""
    if any(plain_name(name) == plain_name(each) for value in given.values() for each in as_list(value)):
        return True
    return any(_rest(name, spelling) is not None for each in _SPELLINGS.values() for spelling in each.split())


def find_columns(stored: Collection[str], given: Names, layout: Layout, dataset: str) -> tuple[Found, list[str]]:
    """Return the columns to read, and the names of the others. Raise if a needed one is missing or in doubt."""
    found: Found = {}
    stored = _without_ignored(stored, given, dataset)
    for ours, value in given.items():
        if value is not None and ours != IGNORE:
            found |= _named(ours, value, stored, dataset)
    for ours, spellings in (_SPELLINGS if layout == "auto" else _D4RL).items():
        if any(_is_part(key, ours) for key in given):
            continue
        free = _unused(stored, found)
        for spelling in spellings.split():
            if ours == "next_observations" and layout == "auto" and _may_follow_another(spelling, given, free):
                continue  # it is refused below, until the user names it
            if layout == "d4rl":
                matches: Found = {ours + x.removeprefix(spelling): x for x in free if _is_part(x, spelling)}
            else:
                matches = _spelt(ours, spelling, free, dataset)
            if matches:
                found |= matches
                break
    present = {ours for ours in _SPELLINGS if any(_is_part(path, ours) for path in found)}
    _require(present | ({"rewards"} & given.keys()), stored, dataset)  # imitation needs no rewards
    unused = list(dict.fromkeys(name.partition("/")[0] for name in _unused(stored, found)))
    if layout == "auto":
        _refuse_resemblances(present | set(given), unused, dataset)
    return found, unused


def _without_ignored(stored: Collection[str], given: Names, dataset: str) -> list[str]:
    ignored = {_stored_name(IGNORE, name, stored, dataset) for name in as_list(given.get(IGNORE))}
    return [name for name in stored if name not in ignored]


def _may_follow_another(spelling: str, given: Names, unread: list[str]) -> bool:
    """Whether a column such as `next_state` may continue another column than the one read as observations."""
    if any(_is_part(key, "observations") for key in given):
        return True
    present = spelling.replace("next_", "").replace("_next", "")
    return present != spelling and any(_rest(name, present) is not None for name in unread)


def _named(ours: str, value: str | list[str], stored: Collection[str], dataset: str) -> Found:
    """The columns that the user has named. One name may also stand for numbered columns, or for a group of parts."""
    if isinstance(value, list):
        return {ours: [_stored_name(ours, name, stored, dataset) for name in value]}
    if value not in stored and (found := _spelt(ours, plain_name(value), stored, dataset)):
        return found
    return {ours: _stored_name(ours, value, stored, dataset)}


def _stored_name(ours: str, name: str, stored: Collection[str], dataset: str) -> str:
    matches = [name] if name in stored else [each for each in stored if plain_name(each) == plain_name(name)]
    if len(matches) == 1:
        return matches[0]
    near = nearest(name, stored)
    fix = f"did you mean {near}?" if near else f"it has {listed(stored)}"
    raise UsageError(f"policy.dataset_columns.{ours} names {name}, which the dataset {dataset} lacks; {fix}")


def _spelt(ours: str, spelling: str, stored: Collection[str], dataset: str) -> Found:
    """The column with this spelling, or else its parts, such as `obs/x`, or else its elements, such as `obs_0`."""
    if spelling == ours and ours in stored:
        return {ours: ours}
    by_rest: dict[str | int, str] = {}
    for name in stored:
        if (rest := _rest(name, spelling)) is not None and by_rest.setdefault(rest, name) != name:
            raise _in_doubt(ours, [by_rest[rest], name], dataset)
    if "" in by_rest:
        if len(by_rest) > 1:  # beside `obs`, `obs2` may be a second element or the next observation
            raise _in_doubt(ours, list(by_rest.values()), dataset)
        return {ours: by_rest[""]}
    if parts := {rest: name for rest, name in by_rest.items() if isinstance(rest, str)}:
        return {ours + rest: name for rest, name in parts.items()}
    return {ours: [by_rest[number] for number in sorted(by_rest)]} if by_rest else {}


def _in_doubt(ours: str, names: list[str], dataset: str) -> UsageError:
    return UsageError(
        f"The dataset {dataset} has {listed(names)}, each of which may hold its {ours}; "
        f"set policy.dataset_columns.{ours} to the right one, or to a list of them"
    )


def _rest(name: str, spelling: str) -> str | int | None:
    """What follows `spelling` in `name`: nothing, a part's `/KEY` or an element's number. None if they differ."""
    plain, spelling = plain_name(name), plain_name(spelling)
    if plain == spelling:
        return ""
    if plain.startswith(f"{spelling}/"):
        return "/" + name.split("/", spelling.count("/") + 1)[-1]
    number = plain.removeprefix(spelling)
    return int(number) if plain.startswith(spelling) and number.isdecimal() else None


def plain_name(name: str) -> str:
    """Drop the letter case and the punctuation, so that `Next Obs [0]` and `next_obs_0` are the same."""
    return re.sub(r"[^\w/]|_", "", folded(name))


def _require(present: set[str], stored: Collection[str], dataset: str) -> None:
    missing = [ours for ours in ("observations", "actions", "rewards") if ours not in present]
    if present.isdisjoint({"terminals", "dones", "episodes"}):
        missing.append("terminals")
    if missing:
        example = "[NAME, NAME]" if missing[0] == "observations" else "NAME"
        others = {
            "terminals": ", or mark the ends with a column done or episode",
            "rewards": ", or for imitation set that to null",
        }.get(missing[0], "")
        raise UsageError(
            f"The dataset {dataset} lacks the column {missing[0]}; it has {listed(stored)}. Give it a row for each "
            f"step, and name the column with --set 'policy.dataset_columns.{missing[0]}={example}'{others}"
        )


def _refuse_resemblances(settled: set[str], unused: list[str], dataset: str) -> None:
    for ours, pattern in _RESEMBLANCES.items():
        if ours not in settled and (alike := [name for name in unused if re.search(pattern, plain_name(name))]):
            raise UsageError(
                f"The dataset {dataset} has {listed(alike)}, which may hold its {ours}; "
                f"set policy.dataset_columns.{ours} to what does, or to null"
            )


def _unused(stored: Collection[str], found: Found) -> list[str]:
    used = {name for value in found.values() for name in as_list(value)}
    return [name for name in stored if name not in used]


def _is_part(path: str, name: str) -> bool:
    return f"{path}/".startswith(f"{name}/")


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
