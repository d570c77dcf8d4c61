"""Encrypted links, and hosts by name."""

import socket

import numpy as np
import pytest

from rlpipe import UsageError
from tests.framework.router.helpers import LOOPBACK, Proxy, free_address, host_and_port, open_router, take, until

KNOWN = np.arange(64, dtype=np.int32)


@pytest.mark.parametrize("encrypt", [False, True])
def test_a_relay_finds_a_known_array_only_without_encryption(stack, encrypt):
    first = open_router(stack, 0, encrypt=encrypt)
    relay = Proxy(stack, first.place.listen, records=True)
    second = open_router(stack, 1, relay.address, encrypt=encrypt)
    for sender, receiver in (second, first), (first, second):
        sender.send(until(lambda sender=sender: sender.links)[0], "data", KNOWN)
        assert (take(receiver) == KNOWN).all()
    traffic = b"".join(relay.traffic)
    assert len(traffic) > 2 * KNOWN.nbytes and traffic.count(KNOWN.tobytes()) == (0 if encrypt else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours", "secret", "message"),
    [
        (True, False, None, "is encrypted; leave out --no-encrypt"),
        (False, True, None, "is not encrypted"),
        (True, True, "another", "has another secret. "),
        (True, False, "another", "another secret, and refuses --no-encrypt"),
    ],
)
def test_a_node_that_differs_is_told_how(stack, monkeypatch, theirs, ours, secret, message):
    first = open_router(stack, 0, encrypt=theirs)
    if secret:
        monkeypatch.setenv("RLPIPE_TOKEN", secret)
    second = open_router(stack, 1, first.place.listen, encrypt=ours)
    with pytest.raises(UsageError, match=message):
        take(second)
    assert not first.links


@pytest.mark.parametrize("listens_on", ["both.test", LOOPBACK])
def test_a_host_whose_first_address_is_ipv6_is_reached(stack, monkeypatch, listens_on):
    resolve = socket.getaddrinfo

    def ipv6_first(host, *args, **kwargs):
        hosts = ["::1", LOOPBACK] if host == "both.test" else [host]
        return [found for each in hosts for found in resolve(each, *args, **kwargs, flags=socket.AI_NUMERICHOST)]

    monkeypatch.setattr(socket, "getaddrinfo", ipv6_first)
    port = host_and_port(free_address())[1]
    first = open_router(stack, 0, listen=f"tcp://{listens_on}:{port}")
    open_router(stack, 1, f"tcp://both.test:{port}")
    assert until(lambda: first.links)[0].node_id == 1
