"""Run a function of yours as several linked processes."""

import argparse
from typing import Any

from rlpipe.cli.options import whole_number

_OPTIONS = "parallel_workers topology protocol labels node_ids ports address attach_to peer_timeout max_restarts"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--package", "-p", default=".", metavar="DIR", help="the folder that holds the module (default: this one)")
    add("--main", "-m", required=True, metavar="MODULE.FUNCTION", help="what each worker calls")
    add("--parallel-workers", type=whole_number(1), metavar="N", help="processes to start (default: 1)")
    add("--topology", choices=["mesh", "star", "alone"], help="link all workers, each to the first, or none")
    add("--protocol", choices=["tcp", "ipc"], help="default: tcp with --ports or --address, else ipc")
    add("--labels", metavar="A,B", help="for task.labels")
    add_network_arguments(parser)


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several machines").add_argument
    add("--ports", metavar="P[,P...]", help="a TCP port for each worker, or the first; alone, it opens all interfaces")
    add("--address", metavar="HOST", help="the address to listen on")
    add("--attach-to", metavar="URL[,URL...]", help="nodes of a job to link to, as tcp://HOST:PORT")
    add("--node-ids", metavar="N[,N...]", help="an id for each worker, or the first")
    add("--peer-timeout", type=float, metavar="SECONDS", help="the silence after which a node is gone (default: 30)")
    add("--max-restarts", type=whole_number(0), metavar="N", help="of a crashed collector or evaluator (default: 3)")


def launch_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _OPTIONS.split() and value is not None}


def run(args: argparse.Namespace) -> None:
    from rlpipe.framework import launch

    launch(args.main, package=args.package, **launch_options(args))
