"""Periodic triggers: by a counter, or by the time spent waiting."""

import time
from dataclasses import dataclass


@dataclass
class Every:
    """Fires once each time a counter has crossed a multiple of `period`. A period of 0 or None never fires."""

    period: int | None
    last: int = 0
    """The counter when it last fired. Start it at -1 to fire at 0 too."""

    def __call__(self, counter: int) -> bool:
        if not self.period or counter // self.period <= self.last // self.period:
            return False
        self.last = counter
        return True

    def state_dict(self) -> dict[str, int]:
        """Return when it last fired, for a snapshot."""
        return {"last": self.last}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore what `state_dict` returned."""
        self.last = state["last"]


class Reminder:
    """Paces the log lines of a long wait: one after `first` seconds, then ever more rarely."""

    def __init__(self, first: float = 5.0) -> None:
        self._began, self._next = time.monotonic(), first

    @property
    def waited(self) -> float:
        """The seconds since it was made."""
        return time.monotonic() - self._began

    def due(self) -> bool:
        """Whether to log a line now."""
        if self.waited < self._next:
            return False
        self._next = self.waited + min(60.0, max(5.0, self.waited))
        return True
