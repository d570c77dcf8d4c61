"""The client side of a link. It polls for its messages, so it needs no port of its own."""

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

import pynng

from rlpipe.framework.router import secret, transport, wire
from rlpipe.framework.router.link import Link
from rlpipe.framework.router.members import QUIET_SECONDS, Members
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_NEVER_MILLISECONDS = 2**31 - 1


class _Broken(Exception):
    """The connection is of no more use."""


class Dialer:
    """Maintains a link to the node at `address`, and reconnects if that node restarts.

    One connection sends and another receives, so that a large message one way delays nothing the other way.
    """

    def __init__(self, address: str, job_secret: bytes, members: Members, encrypts: bool) -> None:
        self.address, self._encrypts = address, encrypts
        self._misses = 0  # attempts without an answer, which take the host's addresses in turn
        self.link = members.new_link()
        self.ever_linked = False
        self._secret, self._members = job_secret, members
        self._closed = Event()
        self._sockets: set[Any] = set()
        self._threads = [
            Thread(target=self._run, args=[sends], name="rlpipe-dial", daemon=True) for sends in (True, False)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        with self._members.changed:
            self._closed.set()
            sockets = list(self._sockets)
        for socket in sockets:
            socket.close()
        for thread in self._threads:
            thread.join()

    def _run(self, sends: bool) -> None:
        patience = QUIET_SECONDS
        while (link := self._current_link()) is not None:
            connection = None
            try:
                connection = self._connect()
                if self._handshake(connection, link):
                    connection.wait_up_to(patience)
                    while not link.ended:
                        self._exchange(connection, link, sends)
                    if link.ended == "left" and not sends:
                        connection.ask({"received": link.received})  # acknowledge the goodbye
            except pynng.Timeout:
                if connection is not None:  # a large message on a slow network may need longer
                    if patience >= self._members.timeout and link.silence < QUIET_SECONDS and not link.ended:
                        log.warning("A message to or from %s takes too long; raise --peer-timeout", self.address)
                    patience = min(2 * patience, max(QUIET_SECONDS, self._members.timeout))
            except (pynng.NNGException, wire.Rejected, _Broken) as error:
                log.debug("The connection to %s broke: %r", self.address, error)
            except Exception as error:
                self._members.fail(error)
                return
            finally:
                if connection is not None:
                    self._hang_up(connection.socket)
            self._closed.wait(_RETRY_SECONDS)

    def _current_link(self) -> Link | None:
        with self._members.changed:
            if self._closed.is_set() or (self.link.ended and self._members.closing):
                return None
            if self.link.ended:
                self.link = self._members.new_link()
            return self.link

    def _connect(self) -> "_Connection":
        misses, addresses = self._misses, transport.resolved(self.address)
        address, socket = addresses[misses % len(addresses)], self._open_socket()
        try:
            try:
                socket.dial(transport.secure(socket, address, self._secret) if self._encrypts else address, block=False)
            except (pynng.AddressInvalid, pynng.InvalidOperation, pynng.NotSupported) as error:
                raise UsageError(f"Cannot attach to {self.address}: {error}; give tcp://HOST:PORT") from None
            return _Connection(socket, self._secret)
        except BaseException as error:
            self._hang_up(socket)
            self._misses = misses + 1
            if self.ever_linked:
                raise
            if isinstance(error, _Denied):
                raise UsageError(f"The job at {self.address} has another secret. {secret.advice()}") from None
            if isinstance(error, _Broken):
                why = transport.why_refused(self._probe, address, self._secret, self._encrypts)
                if why:
                    raise UsageError(f"The job at {self.address} {why}") from None
            raise

    def _open_socket(self) -> Any:
        with self._members.changed:
            if self._closed.is_set():
                raise _Broken
            # The link resends, with its numbers. NNG's own resending would cross connections.
            socket = pynng.Req0(resend_time=-1, recv_max_size=wire.MAX_FRAME_BYTES, reconnect_time_min=200)
            self._sockets.add(socket)
            return socket

    @contextmanager
    def _probe(self) -> Iterator[Any]:
        socket = self._open_socket()
        try:
            yield socket
        finally:
            self._hang_up(socket)

    def _hang_up(self, socket: Any) -> None:
        with self._members.changed:
            self._sockets.discard(socket)
        socket.close()

    def _handshake(self, connection: "_Connection", link: Link) -> bool:
        members = self._members
        hello = {"link": link.name, "established": link.node_id is not None}
        reply = connection.ask({**hello, "node_id": members.node_id, "instance": members.instance})
        # A node that returns from a pause or a partition can be taken for its own rival, until its old link ends.
        if reply["verdict"] == "refused" and not self.ever_linked:
            raise UsageError(f"The node at {self.address} refuses this one: {reply['reason']}")
        if reply["verdict"] == "forgotten":
            members.end(link, "replaced")
        if reply["verdict"] == "welcome":
            with members.changed:  # together, or a broadcast could miss this link
                self.ever_linked = True
                members.established(link, reply["node_id"], reply["instance"])
        return bool(reply["verdict"] == "welcome")

    def _exchange(self, connection: "_Connection", link: Link, sends: bool) -> None:
        reply = connection.ask({**(link.outgoing() if sends else {}), "received": link.received})
        if "verdict" in reply:
            self._members.end(link, "replaced")
            return
        link.heard = time.monotonic()
        link.acknowledge(reply["received"])
        if not sends:
            link.accept(reply)


class _Denied(_Broken):
    """The listener could not authenticate a request."""


class _Connection:
    """Authenticated requests and replies, one at a time."""

    def __init__(self, socket: Any, job_secret: bytes) -> None:
        self.socket = socket
        socket.send_timeout = socket.recv_timeout = int(QUIET_SECONDS * 1000)
        self._key, self._counter = job_secret, 0
        ours = secrets.token_bytes(wire.NONCE_BYTES)
        self._key = wire.connection_key(job_secret, ours, self.ask(ours))
        # The key is for this connection alone. On one that NNG made in its place, it would look like an intruder's.
        for dialer in socket.dialers:
            dialer.reconnect_time_min = _NEVER_MILLISECONDS
        socket.send_timeout = 250  # a send only queues, so it waits only when the connection has gone

    def wait_up_to(self, seconds: float) -> None:
        self.socket.recv_timeout = int(seconds * 1000)

    def ask(self, request: Any) -> Any:
        counter, self._counter = self._counter, self._counter + 1
        try:
            self.socket.send(wire.seal(self._key, wire.REQUEST, counter, request))
        except pynng.Timeout:
            raise _Broken from None
        reply = wire.content(self.socket.recv_msg())
        if len(reply) == len(wire.DENIED):
            raise _Denied
        return wire.unseal(self._key, wire.REPLY, counter, reply)
