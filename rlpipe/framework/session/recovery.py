"""Save snapshots of the training state and resume from them, synchronised across ranks."""

import logging
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlpipe.config.schema import SnapshotSettings
from rlpipe.framework.session.state import TaskState, common_to_ranks
from rlpipe.run.snapshot import slots
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.distributed import from_rank_zero, get_rank, get_world_size, on_any_rank
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_LEAST_SECONDS = 60.0
_SHARE_OF_TIME = 0.02


class Snapshots:
    """Saves and restores this rank's snapshots. Two slots alternate, so a failed write leaves the previous one."""

    def __init__(self, run_path: Path, settings: SnapshotSettings, state: TaskState) -> None:
        self._slots, self._settings, self._state = slots(run_path, get_rank()), settings, state
        self._serial = 0
        self._damage: list[str] = []
        self.seconds = 0.0
        """The total time spent taking snapshots."""
        self._schedule(0)

    @property
    def due(self) -> bool:
        return self._settings.enabled and time.monotonic() >= self._next

    def take(self, run: dict[str, Any]) -> bool:
        """Save this rank's state, with the caller's own state as `run`. Return whether every rank succeeded."""
        began, failed = time.monotonic(), False
        state = {**self._state.gather(), "run": run, "snapshot_seconds": self.seconds}
        label = from_rank_zero({"serial": self._serial, "ranks": get_world_size(), "id": secrets.token_hex(8)})
        try:
            self._slots[self._serial % 2].write(state, label)
        except OSError as error:
            log.error("No snapshot was taken, so a resume will use the previous one, if any: %s", error)
            failed = True
        # Until every rank has this one, the other slot holds the only complete snapshot.
        whole = not on_any_rank(failed)
        self._serial += whole
        self.seconds += (cost := time.monotonic() - began)
        self._schedule(cost)
        return whole

    def restore(self) -> dict[str, Any] | None:
        """Load the newest complete snapshot and return its `run`, or None if no snapshot was ever completed."""
        if (found := self._newest()) is None:
            return None
        state, ranks = found
        if ranks != get_world_size():
            common = from_rank_zero(common_to_ranks(state) if get_rank() == 0 else {})
            _announce_new_ranks(ranks)
            if state is None:
                self._state.adopt(common)
                return dict(common["run"])
        self._state.restore(state)
        self.seconds = state["snapshot_seconds"]
        return dict(state["run"])

    def _newest(self) -> tuple[Any, int] | None:
        """Read the newest complete snapshot: this rank's state (None for a new rank), and how many ranks wrote it."""
        present = [slot for slot in self._slots if slot.path.exists()]
        labels = [label for slot in present if (label := self._attempt(slot.label))] if get_rank() == 0 else []
        files, labels = from_rank_zero((len(present), sorted(labels, key=lambda label: -label["serial"])))
        for label in labels:
            took_part = get_rank() < label["ranks"]
            if files == 1 and label["serial"] == 0 and on_any_rank(took_part and not present):
                return None  # the job died while its ranks were writing their first snapshot
            state = self._attempt(partial(self._read, label)) if took_part else None
            if not on_any_rank(took_part and state is None):
                self._serial = label["serial"] + 1
                return state, label["ranks"]
        if files:
            raise UsageError(
                f"Every snapshot is damaged: {'; '.join(self._damage) or 'see the other ranks'}. "
                "Restore a copy, or start a new run; the weights under ckpt/ are separate files"
            )
        return None

    def _read(self, label: dict[str, Any]) -> Any:
        slot = self._slots[label["serial"] % 2]
        if slot.label() != label:
            raise DamagedFile(slot.path, "it belongs to a different snapshot than rank 0's file")
        return slot.read(self._state.device)

    def _attempt(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except DamagedFile as error:
            log.warning("%s; trying the other snapshot", error)
            self._damage.append(str(error))
            return None

    def _schedule(self, cost: float) -> None:
        interval = self._settings.every_seconds
        self._next = time.monotonic() + (max(_LEAST_SECONDS, cost / _SHARE_OF_TIME) if interval is None else interval)


def _announce_new_ranks(before: int) -> None:
    now = get_world_size()
    others = "The new ranks start with fresh" if now > before else "The ranks that are gone lose their"
    if get_rank() == 0:
        log.warning(
            "The number of ranks changes from %d to %d. The weights, optimiser and counters are kept. "
            "%s episodes, replay, random streams and middleware state.",
            before,
            now,
            others,
        )
