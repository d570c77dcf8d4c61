"""One slot of snapshots on disk."""

import errno
import itertools
import os
import tracemalloc
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from rlpipe.run.snapshot import slots
from rlpipe.run.tensorfile import DamagedFile
from rlpipe.utils import arrays

CHUNK = 4 * 2**20


def noise(chunks, seed=0):
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(chunks * CHUNK)), np.uint8)


def encoded(state):
    return b"".join(arrays.encode(state))


def slot_a():
    return slots(Path("run"), 0)[0]


def chunk_files():
    return {path.name: path.stat().st_ino for path in Path("run/snapshot/rank0/a/chunks").iterdir()}


def test_state_comes_back_as_it_was():
    state = {
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.array(True), np.zeros((0, 2), np.int16), noise(2)[:-5]],
        "tensor": torch.ones(3, dtype=torch.bfloat16),
        (1, 2): deque([2**100, float("inf"), None, "é"], maxlen=5),
    }
    slot_a().write(state, {"serial": 3})
    assert encoded(slot_a().read()) == encoded(state)
    assert slot_a().label() == {"serial": 3}


def test_the_header_which_safetensors_limits_does_not_grow_with_the_state():
    (slot := slot_a()).write([np.zeros(4)] * 5000, {})
    assert int.from_bytes(slot.path.read_bytes()[:8], "little") < 1000


def test_only_chunks_that_have_changed_are_written_and_with_no_copy_of_the_whole():
    replay = noise(8)
    tracemalloc.start()
    try:
        slot_a().write(replay, {})
        writing = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        slot_a().read()
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert writing < 3 * CHUNK and reading < replay.nbytes + 4 * CHUNK

    before = chunk_files()
    replay[5 * CHUNK] ^= 1
    slot_a().write(replay, {})
    assert len(chunk_files()) == 8 and len(chunk_files().items() & before.items()) == 7


def test_any_flipped_bit_is_noticed_or_harmless():
    state = {"step": 1, "values": np.arange(3)}
    (slot := slot_a()).write(state, {"serial": 1})
    data = slot.path.read_bytes()
    for position, bit in itertools.product(range(len(data)), (2, 128)):
        slot.path.write_bytes(data[:position] + bytes([data[position] ^ bit]) + data[position + 1 :])
        try:
            assert encoded([slot.label(), slot.read()]) == encoded([{"serial": 1}, state])
        except DamagedFile as error:
            assert str(slot.path) in str(error)


class Killed(BaseException):
    """Like SIGKILL, it gets past every clean-up of the writer's."""


@pytest.mark.parametrize("fault", [Killed(), OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full"])
def test_a_write_that_breaks_off_at_any_step_leaves_the_old_state_or_the_new(fault, monkeypatch):
    monkeypatch.setattr("rlpipe.run.snapshot._CHUNK_BYTES", 16)
    monkeypatch.setattr("rlpipe.run.snapshot._SMALL_BYTES", 16)
    old, new = np.arange(6), np.array([0, 1, 7, 8, 9, 10])
    for steps in itertools.count():
        slot_a().write(old, {})
        assert len(files := chunk_files()) == 3, "what the broken write left is cleared away"
        calls = itertools.count()

        def failing(original, calls=calls, steps=steps):
            def call(*arguments, **options):
                if next(calls) == steps:
                    raise fault
                return original(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                slot_a().write(new, {})
            except OSError:
                assert chunk_files() == files
            except Killed:
                pass
        assert slot_a().read().tolist() in (old.tolist(), new.tolist())
        if next(calls) <= steps:
            break
    assert steps >= 6 and slot_a().read().tolist() == new.tolist()
