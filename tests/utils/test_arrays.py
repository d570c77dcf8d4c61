import json
import struct
import sys
import types
from contextlib import suppress
from enum import Enum

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpipe.data import Batch
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError
from tests.utils.values import same, seeded, values


def encoded(value):
    return bytearray(b"".join(arrays.encode(value)))


def round_trip(value):
    return arrays.decode(encoded(value))


@seeded
@given(values)
def test_a_value_comes_back_as_it_was(value):
    assert same(round_trip(value), value)


@seeded
@given(values, st.data())
def test_damage_gives_a_decode_error_or_a_value_and_nothing_else(value, data):
    message = encoded(value)
    position = data.draw(st.integers(0, len(message) - 1))
    for wrong_length in message[:position], message + b"\0":
        with pytest.raises(arrays.DecodeError):
            arrays.decode(wrong_length)
    message[position] = data.draw(st.integers(0, 255))
    with suppress(arrays.DecodeError):
        arrays.decode(message)


@pytest.mark.parametrize(
    ("data", "layout"),
    [
        ({"array": 0}, ["|O8", [2]]),
        ({"array": 0}, ["<f4,<f4", [2]]),
        ({"array": 0}, ["<f8", [-1]]),
        ({"array": 0}, ["<f8", [10**15]]),
        ({"array": 1}, ["<f8", [2]]),
        ({"no such type": 0}, ["<f8", [2]]),
    ],
)
def test_a_header_can_ask_for_nothing_but_its_own_numbers_and_the_listed_types(data, layout):
    header = json.dumps([data, [layout]]).encode().ljust(124)
    with pytest.raises(arrays.DecodeError):
        arrays.decode(struct.pack("<I", len(header)) + header + bytes(16))


def test_decoded_arrays_are_aligned_writable_views():
    message = encoded([np.ones(3, np.uint8), np.ones(3)])
    for array in arrays.decode(message):
        assert array.flags.aligned and array.flags.writeable
        assert np.shares_memory(array, np.frombuffer(message, np.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_keep_their_dtype(dtype):
    for tensor in torch.arange(6).reshape(2, 3).T.to(dtype), torch.ones((), dtype=dtype):
        copy = round_trip(tensor)
        assert copy.dtype == dtype and torch.equal(copy, tensor)


def test_a_nested_batch():
    batch = round_trip(Batch(obs=Batch(image=np.ones((2, 3), np.uint8)), reward=np.arange(2.0)))
    assert same(batch[1].obs.image, np.ones(3, np.uint8))
    assert batch.reward.tolist() == [0, 1]


def test_a_text_enum_travels_as_its_value():
    assert same(round_trip(Enum("Mode", {"FAST": "fast"}, type=str).FAST), "fast")


@pytest.mark.parametrize("value", [object(), np.array(["text"]), np.array([None]), len])
def test_what_would_need_pickle_is_refused_with_its_place(value):
    with pytest.raises(UsageError, match=r"the value\['a'\]\[1\] is .* without pickle"):
        arrays.encode({"a": [0, value]})


def test_a_network_thread_can_encode_while_the_main_one_imports_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert arrays.decode(b"".join(arrays.encode(b"nonce"))) == b"nonce"
