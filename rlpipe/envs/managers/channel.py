"""Messages between a manager and one worker: small parts through a socket, and arrays through shared memory."""

import mmap
import os
import pickle
import struct
import tempfile
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

_HEADER = struct.Struct("q")  # the index of the env that the worker is running


def anonymous_memory() -> int:
    """Create anonymous shared memory and return its descriptor. It is freed with its last user, even after a crash."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("rlpipe-envs")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, mmap.PAGESIZE)
    return descriptor


class Channel:
    """One end of a manager-worker connection. It owns the descriptors of the socket and the shared memory.

    The ends take turns, so one block of memory serves both directions. Arrays anywhere in a message go through
    it as pickle's out-of-band buffers, and it grows to fit them.
    """

    def __init__(self, socket: int, memory: int) -> None:
        self.connection, self._memory = Connection(socket), memory
        self._block = mmap.mmap(memory, 0)

    @property
    def busy_env(self) -> int:
        """The index of the env that is running. It is in shared memory, to be readable after a crash or a hang."""
        index: int = _HEADER.unpack_from(self._block)[0]
        return index

    @busy_env.setter
    def busy_env(self, index: int) -> None:
        _HEADER.pack_into(self._block, 0, index)

    def send(self, message: Any, is_step: bool = False) -> None:
        """Send a message. All but step messages use cloudpickle, since they may hold a user's objects."""
        buffers: list[pickle.PickleBuffer] = []
        rest = (pickle if is_step else cloudpickle).dumps(message, 5, buffer_callback=buffers.append)
        arrays = [buffer.raw() for buffer in buffers]
        edges = list(accumulate(map(len, arrays), initial=_HEADER.size))
        if edges[-1] > len(self._block):
            os.ftruncate(self._memory, max(2 * edges[-1], os.fstat(self._memory).st_size))
            self._remap()
        for array, (start, stop) in zip(arrays, pairwise(edges), strict=True):
            self._block[start:stop] = array
        self.connection.send_bytes(pickle.dumps((rest, edges)))

    def receive(self) -> Any:
        """Receive a message, copying its arrays. Raises `EOFError` or `OSError` if the other end is gone."""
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
