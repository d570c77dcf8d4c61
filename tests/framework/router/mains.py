"""Workers that import no torch, and so start quickly. Each says `pid N` once it has its role."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from rlpipe.framework.router import node
from rlpipe.framework.router.members import WATCH
from rlpipe.utils.errors import RunError, UsageError
from tests.framework.router.helpers import take, until

log = logging.getLogger("rlpipe.tests")


def begin():
    """Node 0 is the learner."""
    router = node.current
    router.report(roles=["collector" if router.node_id else "learner"])
    log.info("pid %d", os.getpid())
    return router


def neighbours():
    logging.basicConfig(level=logging.INFO, format="my format, %(message)s")
    router = node.current
    logging.info("hello")
    router.broadcast("data", router.node_id, lambda: None)
    return str([sorted(take(router) for _ in router.place.company), router.place.labels])


def send_and_exit():
    router = begin()
    if router.node_id:
        for number in range(1500):
            router.send(router.links[0], "data", [number, bytes(2000)])
        sys.exit()
    time.sleep(1.5)  # longer than a failing node waits for its messages to be read
    assert [take(router)[0] for _ in range(1500)] == list(range(1500))


def idle():
    """Logs the news of its links until the file `end` appears."""
    router = begin()
    while not Path("end").exists():
        router.wait([WATCH], 0.05)
        if news := router.receive(WATCH):
            log.info("%d %s", news.link.node_id, news.value)
    router.report(job_over=True)


def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    idle()


def broken_collector():
    if begin().node_id:
        return 1 / 0
    until(lambda: False)


def misused_learner():
    """The collector hears of the failure and exits, well before the learner does."""
    router = begin()
    if router.node_id:
        router.report(job_over=True)
        raise RunError("The learner failed")
    until(lambda: not router.links)
    time.sleep(0.5)
    raise UsageError("the true cause")


def slow_last_save():
    """Node 2 never learns that the job is over."""
    router = begin()
    if router.node_id == 2:
        until(lambda: False)
    router.report(job_over=True)
    if router.node_id == 0:
        until(lambda: len(router.links) == 1)
        time.sleep(1.5)
        return "saved"
