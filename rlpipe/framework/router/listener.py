"""The server side of a link: one Rep0 socket, with a context for each request."""

import logging
import math
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

import pynng

from rlpipe.framework.router import secret, transport, wire
from rlpipe.framework.router.link import Link
from rlpipe.framework.router.members import Members
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10.0


@dataclass
class _Connection:
    key: bytes
    counter: int = 0
    link: Link | None = None
    busy: Lock = field(default_factory=Lock)


class _Context(pynng.Context):  # type: ignore[misc]
    def close(self) -> None:
        with suppress(pynng.Closed):  # closing the socket has closed it, and pynng would complain from __del__
            super().close()


class Listener:
    def __init__(self, address: str, job_secret: bytes, members: Members, encrypts: bool) -> None:
        self._secret, self._members = job_secret, members
        self._connections: dict[int, _Connection] = {}
        self._removed: SimpleQueue[int] = SimpleQueue()
        self._warned, self._unreported = -math.inf, 0
        self._socket = pynng.Rep0(recv_max_size=wire.MAX_FRAME_BYTES, send_timeout=int(members.timeout * 1000))
        # This runs on an NNG thread, where taking a lock or touching the socket can deadlock.
        self._socket.add_post_pipe_remove_cb(lambda pipe: self._removed.put(pipe.id))
        try:
            own = transport.resolved(address)[0]
            self._socket.listen(transport.secure(self._socket, own, job_secret) if encrypts else own)
        except pynng.NNGException as error:
            self._socket.close()
            fix = "choose others with --ports" if isinstance(error, pynng.AddressInUse) else "check --address"
            if address.startswith("ipc:"):
                fix = "set TMPDIR to a shorter path, or use --protocol tcp"
            raise UsageError(f"Cannot listen on {address}: {error}; {fix}") from None
        self._pool = ThreadPoolExecutor(2048, "rlpipe-serve")  # made as needed: a waiting request holds one
        self._thread = Thread(target=self._accept, name="rlpipe-listen", daemon=True)
        self._thread.start()

    def forget_closed_connections(self) -> None:
        while not self._removed.empty():
            if self._connections.pop(self._removed.get(), None) is None and not self._members.closing:
                # NNG reports an oversized message in no other way.
                limit = wire.MAX_MESSAGE_BYTES >> 20
                self._warn(f"a connection: it closed unauthenticated, as it does after a message over {limit} MiB")

    def close(self) -> None:
        self._socket.close()
        self._thread.join()
        self._pool.shutdown()

    def _accept(self) -> None:
        with suppress(pynng.Closed, RuntimeError):  # the latter when the interpreter is exiting
            while True:
                context = _Context(self._socket)
                try:
                    self._pool.submit(self._serve, context, context.recv_msg())
                except pynng.Closed:
                    raise
                except pynng.NNGException:
                    context.close()

    def _serve(self, context: Any, message: Any) -> None:
        try:
            with suppress(pynng.NNGException), context:  # the dialer asks again for a reply that is lost
                if message.pipe is not None:
                    context.send(self._reply(message.pipe.id, wire.content(message)))
        except Exception as error:
            self._members.fail(error)

    def _reply(self, pipe: int, frame: memoryview) -> bytes:
        try:
            if (connection := self._connections.get(pipe)) is None:
                return self._greet(pipe, frame)
            with connection.busy:
                request = wire.unseal(connection.key, wire.REQUEST, connection.counter + 1, frame)
                connection.counter += 1
                return wire.seal(connection.key, wire.REPLY, connection.counter, self._answer(connection, request))
        except wire.Rejected as reason:
            advice = f" {secret.advice()}" if "secret" in str(reason) else ""
            self._warn(f"a message: {reason}.{advice}")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self._warn(f"a message: it is malformed ({error!r})")
        return wire.DENIED

    def _greet(self, pipe: int, frame: memoryview) -> bytes:
        theirs, ours = wire.unseal(self._secret, wire.REQUEST, 0, frame), secrets.token_bytes(wire.NONCE_BYTES)
        self._connections[pipe] = _Connection(wire.connection_key(self._secret, theirs, ours))
        return wire.seal(self._secret, wire.REPLY, 0, ours)

    def _answer(self, connection: _Connection, request: dict[str, Any]) -> dict[str, Any]:
        members = self._members
        if (link := connection.link) is None:
            admitted = members.admit(request)
            if isinstance(admitted, dict):
                return admitted
            connection.link = admitted
            return {"verdict": "welcome", "node_id": members.node_id, "instance": members.instance}
        if link.ended and link.ended != "left":
            return {"verdict": "forgotten"}
        link.heard = time.monotonic()
        link.acknowledge(request["received"])
        if "messages" not in request:
            return {**link.outgoing(), "received": link.received}
        link.accept(request)
        return {"received": link.received}

    def _warn(self, what: str) -> None:
        if time.monotonic() - self._warned < _SECONDS_BETWEEN_WARNINGS:
            self._unreported += 1
            return
        more = f" ({self._unreported} more since the last such line)" if self._unreported else ""
        self._warned, self._unreported = time.monotonic(), 0
        log.warning("Rejected %s%s", what, more)
