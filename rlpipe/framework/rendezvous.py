"""An actor-learner job under torchrun: each process is one node, and they find each other through its store."""

import os
from collections.abc import Callable
from typing import Any

from rlpipe.framework.router.node import Place
from rlpipe.framework.router.plan import LaunchOptions, free_ports, linked, own_address
from rlpipe.framework.router.transport import tcp_url
from rlpipe.framework.router.worker import serve
from rlpipe.utils.command import launched_processes, launched_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.torchrun import open_store


def run_as_node(main: Callable[[], Any] | str, options: LaunchOptions) -> Any:
    rank, size = launched_rank(), launched_processes()
    if options.parallel_workers not in (1, size):
        raise UsageError(
            f"This job has {options.parallel_workers} nodes, but torchrun started {size}; start one for each"
        )
    if options.protocol == "ipc":
        raise UsageError("Under torchrun the nodes use TCP; leave out --protocol")
    options = options.model_copy(update={"parallel_workers": size})
    node_ids = options.each_node_id()

    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size) or os.environ["MASTER_ADDR"] in (
        "127.0.0.1",
        "localhost",
    )
    host = options.address or ("127.0.0.1" if one_machine and not options.ports else own_address())
    address = tcp_url(host, _port(options.ports, rank) if options.ports else free_ports(host, 1)[0])
    store = open_store()
    store.set(f"address/{rank}", address)
    company = [other for other in range(size) if linked(options, rank, other)]
    place = Place(
        node_ids[rank],
        address,
        dial=[*(store.get(f"address/{other}").decode() for other in company if other < rank), *options.attach_to],
        company=[node_ids[other] for other in company],
        alone=False,
        labels=options.labels,
        peer_timeout=options.peer_timeout,
        encrypt=options.encrypt,
    )
    return serve(place, main)


def _port(ports: list[int], rank: int) -> int:
    if len(ports) not in (1, launched_processes()):
        raise UsageError(f"--ports is {ports}; give one for each process, or one as the first of a range")
    return ports[0] + rank if len(ports) == 1 else ports[rank]
