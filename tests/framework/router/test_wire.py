import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpipe.framework.router import wire
from rlpipe.utils import arrays
from tests.utils.values import same, seeded, values

KEY = b"key"


@seeded
@given(values, st.integers(0, 2**63))
def test_a_frame_opens_only_with_its_key_direction_and_counter(value, counter):
    frame = wire.seal(KEY, wire.REQUEST, counter, value)
    assert same(wire.unseal(KEY, wire.REQUEST, counter, frame), value)
    for place in (b"other", wire.REQUEST, counter), (KEY, wire.REPLY, counter), (KEY, wire.REQUEST, counter + 1):
        with pytest.raises(wire.Rejected):
            wire.unseal(*place, frame)


@seeded
@given(st.binary(max_size=200))
def test_garbage_is_rejected(garbage):
    for frame in garbage, wire.seal(KEY, wire.REQUEST, 1, None)[:48] + garbage:
        with pytest.raises(wire.Rejected):
            wire.unseal(KEY, wire.REQUEST, 1, frame)


def test_any_flipped_bit_cut_or_addition_is_rejected_before_decoding(monkeypatch):
    frame = wire.seal(KEY, wire.REQUEST, 1, {"data": b"payload"})
    monkeypatch.setattr(arrays, "decode", lambda _: pytest.fail("it was decoded"))
    flipped = [(int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame)) for bit in range(8 * len(frame))]
    for damaged in [*flipped, *(frame[:size] for size in range(len(frame))), frame + b"\0"]:
        with pytest.raises(wire.Rejected):
            wire.unseal(KEY, wire.REQUEST, 1, damaged)


def test_an_authentic_frame_that_cannot_be_decoded_is_rejected(monkeypatch):
    monkeypatch.setattr(arrays, "encode", lambda _: [b"nonsense"])
    with pytest.raises(wire.Rejected, match="cannot be decoded"):
        wire.unseal(KEY, wire.REQUEST, 1, wire.seal(KEY, wire.REQUEST, 1, None))
