import socket
from pathlib import Path

import pytest

from rlpipe.framework.router.plan import LaunchOptions, plan
from rlpipe.utils.errors import UsageError


def places(**options):
    return plan(LaunchOptions.parse({"parallel_workers": 3, **options}), Path("/private"))


@pytest.mark.parametrize(
    ("topology", "dialled"), [("mesh", [[], [0], [0, 1]]), ("star", [[], [0], [0]]), ("alone", [[], [], []])]
)
def test_topologies(topology, dialled):
    expected = [[*(f"ipc:///private/{index}" for index in each), "ipc://job"] for each in dialled]
    assert [place.dial for place in places(topology=topology, attach_to="ipc://job")] == expected


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, "ipc:///private/"),
        ({"attach_to": "tcp://127.0.0.1:1"}, "ipc:///private/"),
        ({"protocol": "tcp"}, "tcp://127.0.0.1:"),
        ({"ports": 7000, "address": "127.0.0.1"}, "tcp://127.0.0.1:700"),
        ({"ports": 7000}, "tcp://0.0.0.0:700"),
    ],
)
def test_only_ports_alone_open_all_interfaces_and_planning_contacts_no_one(options, start, monkeypatch):
    for name in "connect", "connect_ex", "sendto":
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("it made contact"))
    for name in "getaddrinfo", "gethostbyname", "getfqdn":
        monkeypatch.setattr(socket, name, lambda *_: pytest.fail("it looked up a name"))
    for place in places(**options):
        assert place.listen.startswith(start)
        assert "0.0.0.0" not in "".join([place.advertised, *place.dial])


def test_one_number_starts_a_range():
    assert [place.node_id for place in places(node_ids="4")] == [4, 5, 6]
    assert [place.node_id for place in places(node_ids="4, 9,2")] == [4, 9, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"node_ids": "1,2"}, "3 different numbers"),
        ({"node_ids": "1,1,2"}, "3 different numbers"),
        ({"ports": 65535}, "start lower"),
        ({"ports": "many"}, "ports"),
        ({"protocol": "ipc", "ports": 7000}, "has no ports"),
        ({"attach_to": "127.0.0.1:7000"}, "tcp://HOST:PORT"),
        ({"topolgy": "star"}, "topolgy"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(UsageError, match=cause):
        places(**options)
