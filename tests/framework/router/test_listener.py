"""Bad input to a listener that the test has opened, while a good peer goes on using it."""

import socket

import numpy as np
import pynng
import pytest

from rlpipe.framework.router import listener, wire
from rlpipe.framework.router.secret import job_secret
from rlpipe.utils.errors import UsageError
from tests.framework.router.helpers import host_and_port, open_router, take, until

HELLO = {"link": "by hand", "established": False, "node_id": 7, "instance": "a"}


@pytest.fixture
def target(stack, monkeypatch):
    monkeypatch.setattr(wire, "MAX_FRAME_BYTES", 2**20)
    target = open_router(stack, 0, encrypt=False)
    peer = open_router(stack, 1, target.place.listen, encrypt=False)
    until(lambda: peer.links)
    yield target
    peer.send(peer.links[0], "data", "the job goes on")
    assert take(target) == "the job goes on"


class Client:
    def __init__(self, stack, router):
        self.socket = stack.enter_context(pynng.Req0(resend_time=-1, recv_timeout=60_000))
        self.socket.dial(router.place.listen, block=True)

    def ask(self, frame):
        self.socket.send(frame)
        return self.socket.recv()

    def greet(self):
        nonce = bytes(wire.NONCE_BYTES)
        reply = self.ask(wire.seal(job_secret(), wire.REQUEST, 0, nonce))
        return wire.connection_key(job_secret(), nonce, wire.unseal(job_secret(), wire.REPLY, 0, reply))


def test_both_sides_of_a_wrong_secret_say_what_to_do(stack, target, monkeypatch, caplog):
    monkeypatch.setenv("RLPIPE_TOKEN", "another")
    with pytest.raises(UsageError, match=r"has another secret.*RLPIPE_TOKEN"):
        take(open_router(stack, 2, target.place.listen, encrypt=False))
    assert "wrong secret" in caplog.text
    assert "same value on every machine" in caplog.text
    assert [link.node_id for link in target.links] == [1]


def test_garbage_and_truncated_frames_are_denied_with_one_log_line(stack, target, monkeypatch, caplog):
    monkeypatch.setattr(listener, "_SECONDS_BETWEEN_WARNINGS", 1e9)
    rng, client = np.random.default_rng(0), Client(stack, target)
    good = wire.seal(job_secret(), wire.REQUEST, 0, bytes(wire.NONCE_BYTES))
    frames = [rng.bytes(size) for size in range(0, 2000, 50)] + [good[:size] for size in range(len(good))]
    assert {client.ask(frame) for frame in frames} == {wire.DENIED}
    assert caplog.text.count("Rejected") == 1

    monkeypatch.setattr(listener, "_SECONDS_BETWEEN_WARNINGS", 0)
    client.ask(b"more")
    assert f"({len(frames) - 1} more since the last such line)" in caplog.text


def test_bytes_that_are_not_nng_do_no_harm(stack, target):
    stack.enter_context(socket.create_connection(host_and_port(target.place.listen)))  # says nothing at all
    with socket.create_connection(host_and_port(target.place.listen)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    assert Client(stack, target).greet()


def test_a_frame_cannot_be_replayed_into_its_own_connection_or_another(stack, target, caplog):
    client = Client(stack, target)
    key = client.greet()
    hello = wire.seal(key, wire.REQUEST, 1, HELLO)
    reply = client.ask(hello)
    assert wire.unseal(key, wire.REPLY, 1, reply)["verdict"] == "welcome"
    assert client.ask(hello) == client.ask(reply) == wire.DENIED
    assert "replayed" in caplog.text

    other = Client(stack, target)
    assert other.greet() != key  # though its greeting was the same, byte for byte
    assert other.ask(hello) == wire.DENIED


@pytest.mark.parametrize("request_", [None, {}, {**HELLO, "link": []}])
def test_an_authentic_but_malformed_request_is_denied(stack, target, caplog, request_):
    client = Client(stack, target)
    assert client.ask(wire.seal(client.greet(), wire.REQUEST, 1, request_)) == wire.DENIED
    assert "malformed" in caplog.text


def test_an_oversized_frame_closes_its_connection(stack, target, caplog):
    with pytest.raises(pynng.ConnectionReset):
        Client(stack, target).ask(bytes(2 * wire.MAX_FRAME_BYTES))
    until(lambda: "a message over 512 MiB" in caplog.text)


def test_a_port_in_use_is_refused(stack, target):
    with pytest.raises(UsageError, match=r"in use.*--ports"):
        open_router(stack, 2, listen=target.place.listen, encrypt=False)
