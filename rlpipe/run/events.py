"""TensorBoard's event files. A record is its length, a checksum, the event and another checksum."""

import struct
from collections.abc import Iterator
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c


def as_record(event: Event) -> bytes:
    data = event.SerializeToString()
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(data)), data))


def read_events(path: Path) -> Iterator[Event]:
    """The events of a file, up to the first record that is cut off or damaged."""
    data, start = path.read_bytes(), 0
    while start + 12 <= len(data):
        end = start + 12 + struct.unpack_from("<Q", data, start)[0]
        event = data[start + 12 : end]
        if data[end : end + 4] != _checksum(event):
            return
        yield Event.FromString(event)
        start = end + 4


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", masked_crc32c(data))
