"""A two-way stream of messages between two nodes, which outlives the connections that carry it."""

import time
from collections import deque
from collections.abc import Callable
from threading import Condition
from typing import Any, NamedTuple

import numpy as np

from rlpipe.utils.arrays import Buffer

HEARTBEAT_SECONDS = 1.0
GOODBYE = "goodbye"

_MAX_MESSAGES = 1024  # on each side of a link, unacknowledged or unread; one bundle may exceed it
_MAX_BYTES = 64 * 2**20  # likewise
_BUNDLE_BYTES = 2**19  # small messages travel together up to this


class Envelope(NamedTuple):
    channel: str
    data: Buffer


class Link:
    """A reliable channel: it numbers messages, keeps them until they are acknowledged, and drops duplicates.

    The two ends are alike. A dialer and a listener carry `outgoing` of one to `accept` of the other.
    """

    def __init__(self, name: str, changed: Condition, deliver: Callable[["Link", Envelope], None]) -> None:
        self.name = name
        self.node_id: int | None = None
        """The peer's node id, once it has answered."""
        self.instance = ""
        """A random token of the peer's process, which tells a restarted node from its earlier process."""
        self.ended: str | None = None
        """Why the link has ended: `left`, `silent` for too long, or `replaced` by a new link."""
        self.heard = time.monotonic()
        self.reported_quiet = False
        self.rivals: dict[str, float] = {}
        """Other links that claim the peer's node id, and since when."""
        self.received = 0
        self._changed, self._deliver = changed, deliver
        self._outbox: deque[Envelope] = deque()
        self._acknowledged = self._outbox_bytes = self._unread = self._unread_bytes = 0

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard

    @property
    def flushed(self) -> bool:
        return not self._outbox

    @property
    def congested(self) -> bool:
        return len(self._outbox) >= _MAX_MESSAGES or self._outbox_bytes >= _MAX_BYTES

    def post(self, envelope: Envelope) -> None:
        with self._changed:
            if not self.ended:
                self._outbox.append(envelope)
                self._outbox_bytes += len(envelope.data)
                self._changed.notify_all()

    def end(self, why: str) -> None:
        with self._changed:
            self.ended = why
            self._outbox.clear()
            self._outbox_bytes = 0
            self._changed.notify_all()

    def acknowledge(self, received: int) -> None:
        """Drop the messages that the peer has confirmed. `received` is its total count."""
        with self._changed:
            while self._acknowledged < received and self._outbox:
                self._outbox_bytes -= len(self._outbox.popleft().data)
                self._acknowledged += 1
                self._changed.notify_all()

    def outgoing(self) -> dict[str, Any]:
        """Return the oldest unacknowledged messages, waiting up to one heartbeat for any."""
        with self._changed:
            self._changed.wait_for(lambda: self._outbox or self.ended, HEARTBEAT_SECONDS)
            messages: list[Any] = []
            size = 0
            for channel, data in self._outbox:
                size += len(data)
                if size > _BUNDLE_BYTES and messages:
                    break
                messages.append([channel, np.frombuffer(data, np.uint8)])
            return {"first": self._acknowledged, "messages": messages}

    def accept(self, bundle: dict[str, Any]) -> None:
        """Take the new messages. Without room they stay unacknowledged, which holds the sender back."""
        with self._changed:
            if not (bundle["messages"] and self._changed.wait_for(self._has_room, HEARTBEAT_SECONDS)):
                return
            for number, (channel, data) in enumerate(bundle["messages"], bundle["first"]):
                if number == self.received and not self.ended:
                    self.received += 1
                    self._unread += 1
                    self._unread_bytes += len(data)
                    self._deliver(self, Envelope(channel, data.data))

    def release(self, envelope: Envelope) -> None:
        """Mark a delivered message as read, which makes room for more."""
        with self._changed:
            was_full = not self._has_room()
            self._unread -= 1
            self._unread_bytes -= len(envelope.data)
            if was_full:
                self._changed.notify_all()

    def _has_room(self) -> bool:
        return self._unread < _MAX_MESSAGES and self._unread_bytes < _MAX_BYTES
