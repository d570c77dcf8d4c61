"""Named events with arguments."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

Handler = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Events:
    """An event emitter. Handlers run in registration order on the emitting thread, and their exceptions propagate."""

    def __init__(self) -> None:
        self._handlers: dict[str, list[tuple[Handler, bool]]] = defaultdict(list)
        self._unclaimed: dict[str, Arguments] = {}
        self._changed = threading.Condition()

    def on(self, event: str, handler: Handler, once: bool = False) -> None:
        with self._changed:
            self._handlers[event].append((handler, once))

    def off(self, event: str, handler: Handler | None = None) -> None:
        with self._changed:
            self._handlers[event] = [entry for entry in self._handlers[event] if handler not in (None, entry[0])]

    def emit(self, event: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._changed:
            handlers = self._handlers.get(event, [])
            self._handlers[event] = [entry for entry in handlers if not entry[1]]
            self._unclaimed[event] = args, kwargs
            self._changed.notify_all()
        for handler, _ in handlers:
            handler(*args, **kwargs)

    def claim(self, event: str, timeout: float) -> Arguments | None:
        """The arguments of the newest emission that no one has claimed, waiting up to `timeout` for one."""
        with self._changed:
            self._changed.wait_for(lambda: event in self._unclaimed, timeout)
            return self._unclaimed.pop(event, None)
