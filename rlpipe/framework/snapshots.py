"""Taking snapshots and finding the one to resume from, with all ranks in step."""

import logging
import secrets
import time
from pathlib import Path
from typing import Any

from rlpipe.config.schema import SnapshotSettings
from rlpipe.run.snapshot import slots
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils.distributed import from_rank_zero, get_rank, get_world_size, on_any_rank
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_LEAST_SECONDS = 60.0
_SHARE_OF_TIME = 0.02


class Snapshots:
    def __init__(self, run_path: Path, settings: SnapshotSettings) -> None:
        self._slots, self._settings = slots(run_path, get_rank()), settings
        self._serial = 0
        self._damage: list[str] = []
        self.seconds = 0.0
        """Spent on them so far."""
        self._schedule(0)

    @property
    def due(self) -> bool:
        return self._settings.enabled and time.monotonic() >= self._next

    def take(self, state: Any, began: float) -> bool:
        """Write this rank's part, and return whether all ranks have. `began` is when gathering `state` did."""
        label = from_rank_zero({"serial": self._serial, "ranks": get_world_size(), "id": secrets.token_hex(8)})
        failed = False
        try:
            self._slots[self._serial % 2].write(state, label)
        except OSError as error:
            log.error("No snapshot was taken, and the one before stands: %s", error)
            failed = True
        # Until every rank has this one, the other slot holds the only whole snapshot.
        whole = not on_any_rank(failed)
        self._serial += whole
        self.seconds += (cost := time.monotonic() - began)
        self._schedule(cost)
        return whole

    def newest(self) -> tuple[Any, int] | None:
        """This rank's part of the newest whole snapshot, and the number of ranks that took it.

        The part is None for a rank that was not among them. The result is None if no snapshot was ever taken.
        """
        present = [slot for slot in self._slots if slot.path.exists()]
        labels = [label for slot in present if (label := self._attempt(slot.label))] if get_rank() == 0 else []
        for label in from_rank_zero(sorted(labels, key=lambda label: -label["serial"])):
            took_part = get_rank() < label["ranks"]
            state = self._attempt(lambda: self._read(label)) if took_part else None  # noqa: B023
            if not on_any_rank(took_part and state is None):
                self._serial = label["serial"] + 1
                return state, label["ranks"]
        if from_rank_zero(bool(present)):
            raise UsageError(
                f"Every snapshot is damaged: {'; '.join(self._damage) or 'see the other ranks'}. Restore a copy, "
                "or remove the snapshot folder to start over; the weights under ckpt/ still load"
            )
        return None

    def _read(self, label: dict[str, Any]) -> Any:
        slot = self._slots[label["serial"] % 2]
        if slot.label() != label:
            raise DamagedFile(slot.path, "it is not from the same moment as rank 0's")
        return slot.read()

    def _attempt(self, read: Any) -> Any:
        try:
            return read()
        except DamagedFile as error:
            log.warning("%s; trying the other snapshot", error)
            self._damage.append(str(error))
            return None

    def _schedule(self, cost: float) -> None:
        interval = self._settings.every_seconds
        self._next = time.monotonic() + (max(_LEAST_SECONDS, cost / _SHARE_OF_TIME) if interval is None else interval)
