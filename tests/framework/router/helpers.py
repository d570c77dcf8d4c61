"""Routers in this process, launchers in others, and a network that can be made to fail."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from threading import Thread

from rlpipe.framework.router.node import Place, Router
from rlpipe.framework.router.plan import free_ports

LOOPBACK = "127.0.0.1"


def until(condition, seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def free_address():
    return f"tcp://{LOOPBACK}:{free_ports(LOOPBACK, 1)[0]}"


def host_and_port(address):
    return LOOPBACK, int(address.rpartition(":")[2])


def open_router(stack, node_id, *dial, listen=None, **place):
    router = Router(Place(node_id, listen or free_address(), dial=list(dial), alone=False, **place))
    router.open()
    stack.callback(router.close, flush=False)
    return router


def take(router, channel="data"):
    """The value of the next message."""
    return until(lambda: router.wait([channel], 1) or router.receive(channel)).value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Proxy:
    """Forwards connections to `target`. It cuts one after `budget` bytes one way, and refuses all while `down`."""

    def __init__(self, stack, target, budget=float("inf"), records=False):
        self.traffic = [] if records else None
        self.budget, self.down, self.cuts = budget, False, 0
        self._target, self._sockets = host_and_port(target), []
        self._server = socket.create_server((LOOPBACK, 0))
        self.address = f"tcp://{LOOPBACK}:{self._server.getsockname()[1]}"
        Thread(target=self._accept, daemon=True).start()
        stack.enter_context(closing(self))

    def cut(self):
        _hang_up(*self._sockets)

    def close(self):
        _hang_up(self._server, *self._sockets)
        for each in (self._server, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._server.accept()[0], socket.socket()
                self._sockets += [near, far]
                if self.down or far.connect_ex(self._target):
                    _hang_up(near)
                    continue
                for source, sink in (near, far), (far, near):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    Thread(target=self._pump, args=[source, sink], daemon=True).start()

    def _pump(self, source, sink):
        passed = 0
        with suppress(OSError):
            while data := source.recv(2**16):
                if (passed := passed + len(data)) > self.budget:
                    self.cuts += 1
                    break
                if self.traffic is not None:
                    self.traffic.append(data)
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class Command:
    """`rlpipe` with these arguments, in the background. `within` is a command that runs it."""

    module = "rlpipe"

    def __init__(self, stack, *arguments, within=()):
        self._output = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        command = [*within, sys.executable, "-m", self.module, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=self._output, stderr=subprocess.STDOUT)
        stack.enter_context(closing(self))

    @property
    def log(self):
        return Path(self._output.name).read_text()

    def says(self, pattern, times=1):
        """Wait for that many matches in its output, and return them."""
        until(lambda: len(re.findall(pattern, self.log)) >= times or self.process.poll() is not None)
        matches = re.findall(pattern, self.log)
        assert len(matches) >= times
        return matches

    def address(self, node_id):
        return self.says(rf"node {node_id}: NNG listen on (\S+)\n")[0]

    def status(self):
        return self.process.wait(200)

    def close(self):
        self.process.kill()  # its workers follow
        self.process.wait()
        print(self.log)  # for pytest to show after a failure


class Torchrun(Command):
    """One torchrun node, on loopback."""

    module = "torch.distributed.run"

    def __init__(self, stack, *arguments, port=None):
        rendezvous = "--master-addr", LOOPBACK, "--master-port", port or free_ports(LOOPBACK, 1)[0]
        super().__init__(stack, *rendezvous, *arguments, within=["env", "GLOO_SOCKET_IFNAME=lo"])

    @classmethod
    def two_nodes(cls, stack, *arguments):
        (port,) = free_ports(LOOPBACK, 1)
        return [cls(stack, "--nnodes", 2, "--node-rank", node, *arguments, port=port) for node in (0, 1)]

    def close(self):
        self.process.terminate()  # its workers would outlive a kill
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(40)
        super().close()


def freeze(stack, pid):
    os.kill(pid, signal.SIGSTOP)
    stack.callback(thaw, pid)


def thaw(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)
