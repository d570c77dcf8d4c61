"""A node's links and received messages, shared between the network threads and the main thread."""

import logging
import secrets
import time
from collections import defaultdict, deque
from threading import Condition
from typing import Any

from rlpipe.framework.router.link import GOODBYE, HEARTBEAT_SECONDS, Envelope, Link

log = logging.getLogger(__name__)

QUIET_SECONDS = 5 * HEARTBEAT_SECONDS
_DEAD_HOLDER_SECONDS = 3 * HEARTBEAT_SECONDS

WATCH = "job"
"""The channel on which links are announced as they begin and end, in order with their messages on it."""


class Members:
    def __init__(self, node_id: int, timeout: float) -> None:
        self.node_id, self.timeout = node_id, timeout
        self.instance = secrets.token_hex(8)
        self.changed = Condition()
        self.links: dict[str, Link] = {}
        """The links that have not ended, by name, including ones that are still being dialled."""
        self.inbox: dict[str, deque[tuple[Link, Envelope | str]]] = defaultdict(deque)
        self.closing = False
        self.failure: Exception | None = None
        """An error from a network thread, for the main thread to raise."""

    def new_link(self, name: str | None = None) -> Link:
        with self.changed:
            link = Link(name or secrets.token_hex(8), self.changed, self._deliver)
            self.links[link.name] = link
            return link

    def established(self, link: Link, node_id: int, instance: str) -> None:
        with self.changed:
            if link.node_id is None:
                link.node_id, link.instance, link.heard = node_id, instance, time.monotonic()
                self._announce(link, "joined")

    def end(self, link: Link, why: str) -> None:
        with self.changed:
            if self.links.pop(link.name, None):
                link.end(why)
                if link.node_id is not None:
                    self._announce(link, why)

    def fail(self, error: Exception) -> None:
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()

    def admit(self, hello: dict[str, Any]) -> Link | dict[str, Any]:
        """The link that a dialer asks for, or the reply that says why not."""
        with self.changed:
            if hello["instance"] == self.instance:
                return {"verdict": "refused", "reason": "that is this node's own address; remove it from --attach-to"}
            if link := self.links.get(hello["link"]):
                return link
            if hello["established"]:
                return {"verdict": "forgotten"}
            if self.closing:
                return {"verdict": "later"}
            if objection := self._objection(hello["link"], hello["node_id"], hello["instance"]):
                return objection
            link = self.new_link(hello["link"])
            self.established(link, hello["node_id"], hello["instance"])
            return link

    def check_heartbeats(self, own_pause: float) -> None:
        """End the links that have timed out. `own_pause`, the time that this process was suspended, is not counted."""
        with self.changed:
            for link in [link for link in self.links.values() if link.node_id is not None]:
                link.heard = min(link.heard + own_pause, time.monotonic())
                if link.silence > self.timeout:
                    log.warning("Node %d has been silent for %.0f s, and counts as gone", link.node_id, link.silence)
                    self.end(link, "silent")
                elif link.reported_quiet != (link.silence > QUIET_SECONDS):
                    link.reported_quiet = not link.reported_quiet
                    news = f"is silent; it times out at {self.timeout:.0f} s" if link.reported_quiet else "is back"
                    log.warning("Node %d %s", link.node_id, news)

    def _objection(self, name: str, node_id: int, instance: str) -> dict[str, Any] | None:
        taken = {"verdict": "refused", "reason": f"the node id {node_id} is in use; choose others with --node-ids"}
        holder = next((link for link in self.links.values() if link.node_id == node_id), None)
        if node_id == self.node_id:
            return taken
        if holder is None:
            return None
        # The id may be held by an earlier process of the same node, now dead or cut off. Only a heartbeat can tell.
        if holder.silence >= _DEAD_HOLDER_SECONDS:
            self.end(holder, "replaced")
            return None
        # What the holder sent before the claim may be read after it, so that alone is no sign of life.
        if holder.heard > holder.rivals.setdefault(name, time.monotonic()) + HEARTBEAT_SECONDS:
            twice = {"verdict": "refused", "reason": "the two are already linked; attach once, and from one side"}
            return twice if holder.instance == instance else taken
        return {"verdict": "later"}

    def _deliver(self, link: Link, envelope: Envelope) -> None:
        if envelope.channel == GOODBYE:
            self.end(link, "left")
        elif self.closing:
            link.release(envelope)
        else:
            self.inbox[envelope.channel].append((link, envelope))
            self.changed.notify_all()

    def _announce(self, link: Link, news: str) -> None:
        self.inbox[WATCH].append((link, news))
        self.changed.notify_all()
