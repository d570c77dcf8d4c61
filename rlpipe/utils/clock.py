"""A run's clock: the counter that its budget, schedules and curves go by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Clock:
    """What a run counts, and how far it may go: env steps, or gradient updates if it collects nothing."""

    counter: str
    """The field of the context that counts."""
    unit: str
    """What is counted, in the singular."""
    key: str
    """The dotted config key that holds the budget."""
    flag: str
    """The command-line flag that sets `key`."""
    default_budget: int
    """The budget of a run that is started without a config."""
    budget: int | None = None
    """The count at which this run ends, or None for no limit."""

    def now(self, counters: object) -> int:
        """Read the counter from a context or an evaluation."""
        return getattr(counters, self.counter, 0)

    def remaining(self, counters: object) -> float:
        """The fraction of the budget that is left. Without a budget it stays 1."""
        return 1.0 if self.budget is None else max(0.0, 1 - self.now(counters) / self.budget)


ENV_STEPS = Clock("env_step", "env step", "max_env_step", "--steps", 1_000_000)
UPDATES = Clock("train_iter", "update", "policy.max_updates", "--updates", 100_000)

CLOCKS = (ENV_STEPS, UPDATES)


def clock_of(rows: Iterable[Mapping[str, Any]]) -> Clock:
    """Return the clock of the run that wrote these metric rows or this summary."""
    moved = {clock for row in rows for clock in CLOCKS if row.get(clock.counter)}
    return UPDATES if moved == {UPDATES} else ENV_STEPS
