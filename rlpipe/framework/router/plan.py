"""Launch options, and the addresses and connections that they give each node."""

import re
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from rlpipe.framework.router.node import Place
from rlpipe.framework.router.transport import resolved, tcp_url
from rlpipe.utils.errors import UsageError
from rlpipe.utils.settings import Count, Positive, PositiveCount, Settings

_EVERYWHERE, _LOOPBACK = "0.0.0.0", "127.0.0.1"


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if value is None:
        return []
    return value if isinstance(value, Sequence) else [value]


Port = Annotated[int, Field(ge=1, le=65535)]


class LaunchOptions(Settings):
    """The options of `launch`. A list option also takes one value, or comma-separated text."""

    model_config = ConfigDict(extra="forbid")

    parallel_workers: PositiveCount = 1
    """Number of worker processes to start."""
    topology: Literal["mesh", "star", "alone"] = "mesh"
    """Connect all workers (`mesh`), each to the first (`star`), or none (`alone`). All connect to `attach_to`."""
    node_ids: Annotated[list[Count], BeforeValidator(_as_list)] = Field(default_factory=list)
    """A node id for each worker, or the first of a range. By default they count from 0."""
    ports: Annotated[list[Port], BeforeValidator(_as_list)] = Field(default_factory=list)
    """TCP ports: one for each worker, or the first of a range. Without `address` they open on all interfaces."""
    address: str | None = None
    """The address to listen on."""
    attach_to: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    """The addresses of other launchers' nodes, as they log them."""
    protocol: Literal["tcp", "ipc"] | None = None
    """Transport between workers. By default `tcp` with `ports` or `address`, else `ipc`."""
    labels: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Labels of the workers, for `task.labels` and `task.match_labels`."""
    peer_timeout: Annotated[Positive, Field(ge=2)] = 30.0
    """Seconds without a message after which a node is considered dead."""
    max_restarts: Count = 3
    """How many times in a row to restart a crashed collector or evaluator."""
    encrypt: bool = True
    """Use TLS over TCP, keyed from the job secret. It must be the same for every launcher of a job."""

    def each_node_id(self) -> list[int]:
        return _one_each(self.node_ids or [0], self.parallel_workers, "--node-ids")


def plan(options: LaunchOptions, private_folder: Path) -> list[Place]:
    count, node_ids = options.parallel_workers, options.each_node_id()
    for address in options.attach_to:
        if not re.fullmatch(r"tcp://\S+:\d{1,5}|ipc://.+", address):
            raise UsageError(f"--attach-to has {address!r}; give tcp://HOST:PORT or ipc://PATH, as the nodes log it")

    if (options.protocol or ("tcp" if options.ports or options.address else "ipc")) == "tcp":
        host = options.address or (_EVERYWHERE if options.ports else _LOOPBACK)
        ports = _one_each(options.ports, count, "--ports") if options.ports else free_ports(host, count)
        if ports[-1] > 65535:
            raise UsageError(f"--ports runs up to {ports[-1]}, but the last port is 65535; start lower")
        listen = local = advertised = [tcp_url(host, port) for port in ports]
        if host == _EVERYWHERE:
            local = [tcp_url(_LOOPBACK, port) for port in ports]
            advertised = [tcp_url(own_address(), port) for port in ports]
    elif options.ports or options.address:
        raise UsageError("--protocol ipc has no ports or address; leave those out, or use --protocol tcp")
    else:
        listen = local = advertised = [f"ipc://{private_folder / str(index)}" for index in range(count)]

    return [
        Place(
            node_ids[index],
            listen[index],
            advertised[index],
            dial=[*(local[other] for other in range(index) if linked(options, index, other)), *options.attach_to],
            company=[node_ids[other] for other in range(count) if linked(options, index, other)],
            alone=count == 1 and not options.attach_to,
            labels=options.labels,
            peer_timeout=options.peer_timeout,
            encrypt=options.encrypt,
        )
        for index in range(count)
    ]


def linked(options: LaunchOptions, a: int, b: int) -> bool:
    """Whether the topology joins the workers with these indices."""
    return a != b and (options.topology == "mesh" or (options.topology == "star" and 0 in (a, b)))


def free_ports(host: str, count: int) -> list[int]:
    family = socket.AF_INET6 if "[" in resolved(tcp_url(host, 0))[0] else socket.AF_INET
    try:
        with ExitStack() as stack:
            return [
                stack.enter_context(socket.create_server((host, 0), family=family)).getsockname()[1]
                for _ in range(count)
            ]
    except OSError as error:
        raise UsageError(f"Cannot listen on {host}: {error.strerror}; give --address one of this machine's") from None


def own_address() -> str:
    """The IPv4 address of the default route's interface, or of any other, else the host name. Nothing is sent."""
    if sys.platform == "linux":
        import fcntl

        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        with socket.socket() as probe:
            for interface, *_ in sorted(routes, key=lambda route: route[1] != "00000000"):
                with suppress(OSError):
                    reply = fcntl.ioctl(probe, 0x8915, struct.pack("256s", interface.encode()))  # SIOCGIFADDR
                    return socket.inet_ntoa(reply[20:24])
    return socket.gethostname()


def _one_each(given: list[int], count: int, flag: str) -> list[int]:
    values = list(range(given[0], given[0] + count)) if len(given) == 1 else given
    if len(set(values)) != count or len(values) != count:
        raise UsageError(f"{flag} is {given}; give {count} different numbers, or one as the first of a range")
    return values
