"""Doing something every so many steps, when the counter moves in jumps."""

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
