from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlpipe.framework.router import link, wire
from rlpipe.framework.router.members import WATCH, Members
from rlpipe.utils.errors import UsageError
from tests.framework.router.helpers import Proxy, free_address, open_router, take, until

both_ways = pytest.mark.parametrize("order", [1, -1], ids=["from the listener", "from the dialer"])


def pair(stack, budget=None, **place):
    listener = open_router(stack, 0, **place)
    proxy = budget and Proxy(stack, listener.place.listen, budget)
    dialer = open_router(stack, 1, proxy.address if proxy else listener.place.listen, **place)
    assert take(listener, WATCH) == take(dialer, WATCH) == "joined"
    return [listener, dialer], proxy


def send_all(router, values):
    for value in values:
        router.broadcast("data", value, meanwhile=lambda: None)


@pytest.mark.slow_after_first
@both_ways
def test_a_model_and_a_burst_reach_a_slow_reader_once_and_in_order_in_bounded_memory(stack, order):
    sender, reader = pair(stack)[0][::order]
    model = np.random.default_rng(0).random(2**20)  # 8 MiB
    outbound = sender.links[0]
    sending = stack.enter_context(ThreadPoolExecutor()).submit(send_all, sender, [model, *range(5000)])
    stack.callback(outbound.end, "left")

    until(lambda: outbound.congested and reader.links[0].received >= 1024)
    assert not sending.done()
    assert np.array_equal(take(reader), model)
    for number in range(5000):
        assert take(reader) == number
        assert reader.links[0].received - number <= 2 * 1024 + 2
    sending.result()
    until(lambda: outbound.flushed)
    assert reader.receive("data") is None


def test_unread_messages_are_bounded_in_bytes_too(stack, monkeypatch):
    monkeypatch.setattr(link, "_MAX_BYTES", 2**21)
    (reader, sender), _ = pair(stack)
    for number in range(8):
        sender.send(sender.links[0], "data", np.full(2**20, number, np.uint8))
    until(lambda: reader.links[0].received >= 2)
    heard = sender.links[0].heard
    until(lambda: sender.links[0].heard > heard + link.HEARTBEAT_SECONDS)

    assert reader.links[0].received == 2
    assert [take(reader)[0] for _ in range(8)] == list(range(8))


@pytest.mark.slow
@both_ways
def test_dropped_connections_lose_and_repeat_nothing_and_alarm_no_one(stack, order, caplog):
    routers, proxy = pair(stack, budget=2**21)
    sender, reader = routers[::order]
    send_all(sender, ([number, bytes(10_000)] for number in range(600)))
    assert [take(reader)[0] for _ in range(600)] == list(range(600))
    assert proxy.cuts >= 2
    for number in range(3):  # and while the link is idle
        until(lambda: sender.links[0].flushed)
        proxy.cut()
        send_all(sender, [number])
        assert take(reader) == number

    assert reader.receive("data") is reader.receive(WATCH) is sender.receive(WATCH) is None
    assert "secret" not in caplog.text


def test_messages_wait_for_a_listener_that_starts_late(stack):
    address = free_address()
    early = open_router(stack, 1, address)
    send_all(early, range(3))
    assert early.unreached == [address]

    late = open_router(stack, 0, listen=address)
    assert [take(late) for _ in range(3)] == [0, 1, 2]
    assert early.unreached == []


@both_ways
def test_closing_delivers_what_was_sent(stack, order):
    sender, reader = pair(stack)[0][::order]
    send_all(sender, [bytes(10**7), "last"])
    sender.close()
    assert [len(take(reader)), take(reader), take(reader, WATCH)] == [10**7, "last", "left"]


@pytest.mark.slow
def test_a_partition_past_the_deadline_ends_the_link_and_a_new_one_follows(stack, caplog):
    routers, proxy = pair(stack, budget=2**30, peer_timeout=3)
    proxy.down = True
    proxy.cut()
    assert [take(router, WATCH) for router in routers] == ["silent", "silent"]
    assert "Node 1 has been silent" in caplog.text

    proxy.down = False
    assert [take(router, WATCH) for router in routers] == ["joined", "joined"]
    send_all(routers[1], ["again"])
    assert take(routers[0]) == "again"


@pytest.mark.slow
def test_a_node_id_is_refused_while_its_holder_lives_and_free_once_that_is_cut_off(stack):
    (listener, holder), proxy = pair(stack, budget=2**30)
    for node_id in (0, 1):
        rival = open_router(stack, node_id, listener.place.listen)
        with pytest.raises(UsageError, match=f"node id {node_id} is in use; choose others with --node-ids"):
            take(rival)
        rival.close()
    send_all(holder, ["frozen"])
    assert take(listener) == "frozen"

    proxy.close()
    heir = open_router(stack, 1, listener.place.listen)
    assert take(heir, WATCH) == "joined"
    assert [take(listener, WATCH), take(listener, WATCH)] == ["replaced", "joined"]


def test_a_request_that_was_under_way_does_not_prove_its_sender_alive():
    members, hello = Members(0, timeout=30), {"established": False, "node_id": 1}
    holder = members.admit({**hello, "link": "old", "instance": "a"})
    claim = {**hello, "link": "new", "instance": "b"}
    assert members.admit(claim) == {"verdict": "later"}
    holder.heard = holder.rivals["new"] + 0.1
    assert members.admit(claim) == {"verdict": "later"}


def test_a_node_that_dials_itself_is_told_so(stack):
    address = free_address()
    with pytest.raises(UsageError, match="own address"):
        take(open_router(stack, 0, address, listen=address))


def test_the_sender_checks_what_it_sends(stack, monkeypatch):
    (reader, sender), _ = pair(stack)
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 2**20)
    with pytest.raises(UsageError, match="2 MiB exceeds the limit of 1 MiB"):
        send_all(sender, [bytes(2**21)])
    with pytest.raises(UsageError, match="without pickle"):
        send_all(sender, [object()])
    array = np.zeros(3)
    send_all(sender, [array])
    array += 1
    assert take(reader).tolist() == [0, 0, 0]
