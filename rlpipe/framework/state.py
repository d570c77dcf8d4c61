"""The state of a whole task: gathering it from the middleware, and handing it back."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rlpipe.framework.context import Context
from rlpipe.framework.scheduler import Stage
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import global_rng_state, set_global_rng_state

log = logging.getLogger(__name__)

T = TypeVar("T")


def numbered(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """By name, with `#2`, `#3`, ... on later occurrences."""
    seen: Counter[str] = Counter()
    by_name = {}
    for name, value in pairs:
        seen[name] += 1
        by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = value
    return by_name


class TaskState:
    """Each middleware's own state, and once each the objects that any of them lists in `shared`."""

    def __init__(self, stages: list[Stage]) -> None:
        shared: dict[int, tuple[str, Any]] = {}
        for stage in stages:
            _find_shared(stage.middleware, shared)
        own = {id(stage.middleware): (stage.name, stage.middleware) for stage in stages}
        stateful = [pair for key, pair in own.items() if key not in shared and hasattr(pair[1], "state_dict")]
        self._parts: dict[str, Any] = numbered(
            [*((f"shared {name}", part) for name, part in shared.values()), *stateful]
        )
        self._reported: set[str] = set()
        for name, part in self._parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UsageError(f"{name} needs both state_dict and load_state_dict, or it could not be resumed")

    def gather(self, ctx: Context) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        return {
            "ctx": self._savable(ctx.state_dict(), "ctx."),
            "parts": self._savable(parts),
            "rng": global_rng_state(),
        }

    def restore(self, state: dict[str, Any], ctx: Context) -> None:
        ctx.load_state_dict(state["ctx"])
        saved = state["parts"]
        for name in self._parts.keys() - saved.keys():
            log.warning("The snapshot has no state for %s, which starts anew", name)
        for name in saved.keys() - self._parts.keys():
            log.warning("The snapshot has state for %s, but this pipeline has no such part", name)
        self._load(saved)
        set_global_rng_state(state["rng"])

    def adopt(self, common: dict[str, Any], ctx: Context) -> None:
        """Take what `common_to_ranks` has picked from another rank's state."""
        ctx.load_state_dict(common["ctx"])
        self._load(common["parts"])

    def _load(self, saved: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            try:
                if name in saved:
                    part.load_state_dict(saved.pop(name))
            except (RuntimeError, LookupError, ValueError, AttributeError) as error:
                raise UsageError(
                    f"The snapshot's {name} does not fit this run's ({error}); resume with the settings that it had"
                ) from error

    def _savable(self, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """One odd value must not cost a long run its whole snapshot."""
        kept = {}
        for name, value in values.items():
            try:
                arrays.split(value, [], prefix + name)
                kept[name] = value
            except UsageError as error:
                if prefix + name not in self._reported:
                    self._reported.add(prefix + name)
                    log.warning("Snapshots leave out %s%s: %s", prefix, name, error)
        return kept


def common_to_ranks(state: dict[str, Any]) -> dict[str, Any]:
    """The counters and the policies, which are the same on every rank."""
    parts = {name: part for name, part in state["parts"].items() if name.startswith("shared policy")}
    return {"ctx": state["ctx"], "parts": parts}


def _find_shared(holder: object, found: dict[int, tuple[str, Any]]) -> None:
    shared = getattr(holder, "shared", None)
    for name, parts in shared.items() if isinstance(shared, Mapping) else ():
        for part in parts if isinstance(parts, list) else [parts]:
            if id(part) not in found:
                found[id(part)] = name, part
                _find_shared(part, found)
