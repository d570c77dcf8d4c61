"""The router, through which a node's main thread sends to and receives from other nodes."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import Any, NamedTuple

from rlpipe.framework.router import wire
from rlpipe.framework.router.dialer import Dialer
from rlpipe.framework.router.link import GOODBYE, Envelope, Link
from rlpipe.framework.router.listener import Listener
from rlpipe.framework.router.members import QUIET_SECONDS, WATCH, Members
from rlpipe.framework.router.secret import job_secret
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Reminder

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_COMPANY_SECONDS = 20.0


@dataclass
class Place:
    """A node's network settings: where it listens, and which nodes it connects to."""

    node_id: int = 0
    listen: str = ""
    advertised: str = ""
    """How others reach it, where `listen` names all interfaces."""
    dial: list[str] = field(default_factory=list)
    company: list[int] = field(default_factory=list)
    """The nodes of the same launcher that it is to be linked with."""
    alone: bool = True
    """Whether it is its launcher's only node, and attaches to no other."""
    labels: list[str] = field(default_factory=list)
    peer_timeout: float = 30.0
    encrypt: bool = True


class Message(NamedTuple):
    link: Link
    value: Any
    """On the channel `WATCH`, text is news of the link itself: `joined`, or why it has ended."""


class Router:
    """Sends to and receives from the directly linked nodes: each message once, in order for each sender.

    A router that was never opened stands for a lone process.
    """

    def __init__(self, place: Place | None = None, report: Callable[..., None] = lambda **_: None) -> None:
        self.place = place or Place()
        self.node_id = self.place.node_id
        """This node's id, which is unique in the job."""
        self.is_active = False
        """Whether this process is a launched node whose router is open."""
        self.incarnation = 0
        """How often this node id has joined the job before. It keeps a restarted node's random streams new."""
        self.report = report
        """Tells the launcher something about this node, as keyword arguments."""
        self._members = Members(self.node_id, self.place.peer_timeout)

    @property
    def links(self) -> list[Link]:
        """The links that are connected."""
        with self._members.changed:
            return [link for link in self._members.links.values() if link.node_id is not None]

    @property
    def unreached(self) -> list[str]:
        """The addresses at which no node has answered."""
        return [dialer.address for dialer in self._dialers if dialer.link.node_id is None]

    def open(self) -> None:
        place, secret = self.place, job_secret()
        self._listener = Listener(place.listen, secret, self._members, place.encrypt)
        log.info("NNG listen on %s", place.advertised or place.listen)
        self._dialers = [Dialer(address, secret, self._members, place.encrypt) for address in place.dial]
        self._closed = Event()
        self._watchdog = Thread(target=self._watch, name="rlpipe-watch", daemon=True)
        self._watchdog.start()
        self.is_active = True

    def meet_company(self) -> None:
        """Wait for the nodes that were started with this one, so that its first event reaches them."""
        met: set[int | None] = set()

        def all_met() -> bool:
            met.update(link.node_id for link, _ in self._members.inbox.get(WATCH, ()))
            return met.issuperset(self.place.company)

        if not self._wait(all_met, _COMPANY_SECONDS):
            log.warning("Going on without nodes %s, which have not answered", set(self.place.company) - met)

    def send(self, link: Link, channel: str, value: Any) -> None:
        """Queue a copy of `value`, without waiting. It is for the caller to bound what it has under way."""
        link.post(_envelope(channel, value))

    def broadcast(self, channel: str, value: Any, meanwhile: Callable[[], object]) -> None:
        """Send to every link, waiting for those that are far behind. `meanwhile` keeps this node reading."""
        envelope = _envelope(channel, value)
        with self._members.changed:  # a first dial holds messages for its peer; a later one may never be answered
            links = {*self.links, *(dialer.link for dialer in self._dialers if not dialer.ever_linked)}
        for link in links:
            reminder = Reminder()
            while link.congested:
                meanwhile()
                self._wait(lambda link=link: not link.congested, _TICK_SECONDS)  # type: ignore[misc]
                if reminder.due():
                    log.info("Waiting for %s to read its messages", "a peer" if link.node_id is None else link.node_id)
            link.post(envelope)

    def receive(self, channel: str) -> Message | None:
        """The oldest unread message on `channel`, if there is one."""
        if self._members.failure:
            raise self._members.failure
        if not (queue := self._members.inbox.get(channel)):
            return None
        link, content = queue.popleft()
        if isinstance(content, str):
            return Message(link, content)
        link.release(content)
        return Message(link, arrays.decode(content.data))

    def wait(self, channels: Iterable[str], timeout: float) -> None:
        """Sleep until one of `channels` has a message, or for `timeout` seconds."""
        self._wait(lambda: any(map(self._members.inbox.get, channels)), timeout)

    def close(self, flush: bool = True) -> None:
        """Say goodbye, and wait until each peer that still answers has everything."""
        if not self.is_active:
            return
        self.is_active = False
        members = self._members
        with members.changed:
            members.closing, members.failure = True, None
            for queue in members.inbox.values():  # make room, or two closing nodes could wait for each other
                while queue:
                    link, content = queue.popleft()
                    if isinstance(content, Envelope):
                        link.release(content)
        try:
            self._say_goodbye(flush)
        finally:
            self._closed.set()
            self._watchdog.join()
            for link in list(members.links.values()):
                members.end(link, "left")
            for dialer in self._dialers:
                dialer.close()
            self._listener.close()

    def _say_goodbye(self, flush: bool) -> None:
        began, reminder = time.monotonic(), Reminder()
        waiting = [link for link in self._members.links.values() if link.node_id is not None or not link.flushed]
        for link in waiting:
            link.post(Envelope(GOODBYE, b""))
        while waiting and (flush or time.monotonic() - began < 1):
            with self._members.changed:
                self._members.changed.wait_for(lambda: all(link.flushed for link in waiting), _TICK_SECONDS)  # noqa: B023
            for link in waiting:
                if link.flushed:  # or it would be polled, without a pause, for as long as the others take
                    self._members.end(link, "left")
                elif min(link.silence, time.monotonic() - began) > QUIET_SECONDS:
                    log.warning("Leaving without an answer from node %s; its last messages are lost", link.node_id)
                    self._members.end(link, "silent")
            waiting = [link for link in waiting if not link.ended]
            if reminder.due():
                log.info("Waiting for nodes %s to read their messages", [link.node_id for link in waiting])
        time.sleep(0.05)  # closing a socket drops the replies that it is still writing

    def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        members = self._members
        with members.changed:
            members.changed.wait_for(lambda: members.failure or condition(), timeout)
            if members.failure:
                raise members.failure
            return condition()

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            late = now - before - _TICK_SECONDS
            before = now
            self._members.check_heartbeats(own_pause=late if late > 1 else 0)
            self._listener.forget_closed_connections()


def _envelope(channel: str, value: Any) -> Envelope:
    parts = arrays.encode(value, "the message")
    if (size := sum(map(len, parts))) > wire.MAX_MESSAGE_BYTES:
        raise UsageError(
            f"A message of {size / 2**20:.0f} MiB exceeds the limit of {wire.MAX_MESSAGE_BYTES >> 20} MiB; "
            "send less at once, for experience with a lower policy.collect.n_sample"
        )
    return Envelope(channel, b"".join(parts))


current = Router()
"""This process's router. A worker replaces it before it calls the user's function."""
