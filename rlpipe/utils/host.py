"""Host steps: the Python that must still run when several updates are replayed in one call.

Counting an optimiser's step and drawing from a NumPy generator are examples. Each passes its result to the update in
tensors, so all of them can run before the call.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class Host(Protocol):
    def run(self, step: Callable[[], object], fills: Sequence[Any], undo: Callable[[], None] | None = None) -> None:
        """Call `step` now, and before each replay. It writes to the tensors `fills`, and `undo` takes a call back."""


HOST: ContextVar[Host | None] = ContextVar("host", default=None)


def recording_host() -> Host | None:
    """What takes the host steps, if a function that is to be repeated is being recorded."""
    return HOST.get()
