"""Messages between a manager and one worker: small parts through a socket, and arrays through shared memory."""

import mmap
import os
import pickle
import struct
import tempfile
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from typing import Any

_HEADER = struct.Struct("q")  # the env that the worker is busy with


def nameless_memory() -> int:
    """The descriptor of a block that has no name, and so is freed with its last user however that ends."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rlpipe-envs")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return descriptor


class Channel:
    """One end, which owns both descriptors. The ends take turns, so one block serves both directions.

    Arrays are found by pickle wherever they are in a message, and the block grows to fit them.
    """

    def __init__(self, socket: int, memory: int) -> None:
        self.connection, self._memory = Connection(socket), memory
        self._block = mmap.mmap(memory, 0)

    @property
    def busy_env(self) -> int:
        """Kept in the block, so that it can be read of a worker that is dead or stuck."""
        index: int = _HEADER.unpack_from(self._block)[0]
        return index

    @busy_env.setter
    def busy_env(self, index: int) -> None:
        _HEADER.pack_into(self._block, 0, index)

    def send(self, message: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(message, 5, buffer_callback=buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        edges = list(accumulate(map(len, arrays), initial=_HEADER.size))
        if edges[-1] > len(self._block):
            os.ftruncate(self._memory, max(2 * edges[-1], os.fstat(self._memory).st_size))
            self._remap()
        for array, (start, stop) in zip(arrays, pairwise(edges), strict=True):
            self._block[start:stop] = array
        self.connection.send_bytes(pickle.dumps((rest, edges)))

    def receive(self) -> Any:
        """The next message, with arrays of its own. It raises `EOFError` or `OSError` if the other end is gone."""
        rest, edges = pickle.loads(self.connection.recv_bytes())
        if edges[-1] > len(self._block):
            self._remap()
        with memoryview(self._block) as block:
            buffers = [bytearray(block[start:stop]) for start, stop in pairwise(edges)]
        return pickle.loads(rest, buffers=buffers)

    def close(self) -> None:
        self.connection.close()
        self._block.close()
        os.close(self._memory)

    def _remap(self) -> None:
        self._block.close()
        self._block = mmap.mmap(self._memory, 0)
