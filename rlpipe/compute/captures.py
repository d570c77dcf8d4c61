"""A policy's captured functions: their tables, the histories that snapshots keep, and what is logged of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch

from rlpipe.compute.capture.captured import Captured, History
from rlpipe.compute.settings import Compiles
from rlpipe.compute.tensors import CPU
from rlpipe.compute.threads import SecondCore

log = logging.getLogger(__name__)

Kind = Literal["acting", "estimating", "updating", "repeating"]

_MAX_ACTORS = 16  # pairs of an acting function and its argument, such as a generator
_MAX_WARNINGS = 8
_NOT_COMPILED = {
    False: "",
    True: ", uncompiled since the batch is under batch_size",
    "auto": ", and will be compiled if the run is long enough",
}


class Captures:
    def __init__(self, device: torch.device, second_core: SecondCore) -> None:
        self._device, self._second_core = device, second_core
        self.tables: dict[Kind, dict[Hashable, Captured]] = defaultdict(dict)
        self.has_warned_of_updates = False
        self._histories: dict[str, History] = {}
        self._said: set[Hashable] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not replay on the original's tensors."""
        return {**vars(self), "tables": defaultdict(dict)}

    def add(
        self, kind: Kind, key: Hashable, function: Callable[..., Any], what: str, name: str, compiles: Compiles
    ) -> Captured:
        """Capture `function`. Warnings call it `what`, and snapshots keep its history under `name`."""
        table, history = self.tables[kind], self._histories.setdefault(name, History())
        if kind == "acting" and len(table) >= _MAX_ACTORS:
            del table[next(iter(table))]
        report = partial(self._warn, kind, what)
        table[key] = Captured(function, compiles, report, history, self._device, self._second_core)
        # Where updates are not repeated, each is captured by itself. Values fail for a cause that acting reports.
        table[key].reports_fallback = kind in ("acting", "updating")
        return table[key]

    @property
    def is_long_compiled(self) -> bool:
        """Whether some function has had as many calls since it was compiled as before."""
        return any(0 < 2 * history.compiled_at <= history.calls for history in self._histories.values())

    def replays(self, *kinds: Kind) -> int:
        return sum(each.replays for kind in kinds for each in self.tables[kind].values())

    def path_of_updates(self, compiles: Compiles) -> str | None:
        """How the updates run, for the log, or None if that is not settled yet."""
        repeating = self.tables["repeating"].values()
        captured = [*self.tables["updating"].values(), *(each for each in repeating if each.replays)]
        if not captured:
            return None if repeating else "run in plain torch, because they use no UpdateStep"
        if reason := next((each.slow_because for each in captured if not each.replays), None):
            return f"run in plain torch, because {reason}"
        if self._device != CPU:
            return "are replayed from a CUDA graph"
        if any(each.compiled for each in captured):
            return "run as compiled C++"
        return f"are replayed from a tape{_NOT_COMPILED[compiles]}"

    def note_calls_to_torch(self, rollout: Captured) -> None:
        if rollout.in_torch and rollout.in_torch not in self._said:
            log.info("The rollout's compiled code stops for torch's %s, at each step", ", ".join(rollout.in_torch))
            self._said.add(rollout.in_torch)

    def state_dict(self) -> dict[str, Any]:
        live = {id(each.history): each.saved_history() for table in self.tables.values() for each in table.values()}
        return {name: asdict(live.get(id(history), history)) for name, history in self._histories.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._histories = {name: History(**values) for name, values in state.items()}
        self.tables.clear()

    def _warn(self, kind: Kind, what: str, fate: str) -> None:
        """Warn once of each cause. Acting and updating often share one."""
        if fate not in self._said and len(self._said) < _MAX_WARNINGS:
            log.warning("%s %s", what, fate)
            self._said.add(fate)
            self.has_warned_of_updates |= kind in ("updating", "repeating")


def code_of(function: Any) -> Hashable:
    """A key for `function` that is the same for each new bound method, lambda or partial of the same code."""
    while isinstance(function, partial):
        function = function.func
    function = getattr(function, "__wrapped__", function)
    return getattr(function, "__code__", None) or type(function).__qualname__


def name_of(function: Any) -> str:
    code = code_of(function)
    return str(getattr(code, "co_qualname", code))
