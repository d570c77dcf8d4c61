"""The wire format: frames that are authenticated before decoding, and protected against replay.

    frame = HMAC-SHA256(key, the rest) | version (7 bytes) | direction (1) | counter (8) | body

A connection opens with a nonce from each side, framed under the job secret with counter 0. From then on
its key is derived from the secret and both nonces, and the counter goes up by one with each request.
"""

import hmac
import struct
from typing import Any

import numpy as np

from rlpipe.utils import arrays

MAX_MESSAGE_BYTES = 512 * 2**20
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 2**20
NONCE_BYTES = 16
DENIED = b"denied"
"""The bare reply to a frame that fails authentication."""

REQUEST, REPLY = b">", b"<"
_VERSION = b"rlpipe1"
_MAC_BYTES = 32
_PREFIX = struct.Struct("<7scQ")
_BODY = _MAC_BYTES + _PREFIX.size


class Rejected(Exception):
    """A frame is not to be trusted."""


def connection_key(secret: bytes, dialer_nonce: bytes, listener_nonce: bytes) -> bytes:
    return hmac.digest(secret, b"connection" + dialer_nonce + listener_nonce, "sha256")


def seal(key: bytes, direction: bytes, counter: int, value: Any) -> bytes:
    parts = [_PREFIX.pack(_VERSION, direction, counter), *arrays.encode(value)]
    mac = hmac.new(key, digestmod="sha256")
    for part in parts:
        mac.update(part)
    return b"".join([mac.digest(), *parts])


def unseal(key: bytes, direction: bytes, counter: int, frame: arrays.Buffer) -> Any:
    """The value in a frame that was sealed with these arguments. Its arrays are views of `frame`."""
    view = memoryview(frame)
    if len(view) < _BODY:
        raise Rejected("it is too short to be an rlpipe message")
    version, *place = _PREFIX.unpack_from(view, _MAC_BYTES)
    if version != _VERSION:
        raise Rejected("it is not an rlpipe message, or is from another version of the protocol")
    mac = hmac.new(key, view[_MAC_BYTES:], "sha256")  # unlike hmac.digest, this lets other threads run
    if not hmac.compare_digest(mac.digest(), view[:_MAC_BYTES]):
        raise Rejected("it has the wrong secret, or is damaged or replayed")
    if place != [direction, counter]:
        raise Rejected("it is replayed or out of order")
    try:
        return arrays.decode(view[_BODY:])
    except arrays.DecodeError as error:
        raise Rejected(f"it cannot be decoded ({error})") from None


def content(message: Any) -> memoryview:
    """A writable copy of a pynng message. Its own memory is freed with it, even under a view."""
    return np.frombuffer(message._buffer, np.uint8).copy().data
