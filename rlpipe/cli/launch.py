"""Run a Python function in several connected worker processes."""

import argparse
from typing import Any

from rlpipe.cli.options import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--package",
        "-p",
        default=".",
        metavar="DIR",
        help="the folder that holds the module (default: the current one)",
    )
    add("--main", "-m", required=True, metavar="MODULE.FUNCTION", help="the function that each worker calls")
    add(
        "--parallel-workers", type=whole_number(1), metavar="N", help="number of worker processes to start (default: 1)"
    )
    add(
        "--topology",
        choices=["mesh", "star", "alone"],
        help="connect all workers to each other (mesh, the default), each to the first (star), or none (alone)",
    )
    add(
        "--protocol",
        choices=["tcp", "ipc"],
        help="transport between workers (default: tcp with --ports or --address, else ipc)",
    )
    add("--labels", metavar="A,B", help="comma-separated labels of the workers, for task.labels and task.match_labels")
    add_network_arguments(parser)


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several machines").add_argument
    add(
        "--ports",
        metavar="P[,P...]",
        help="a TCP port for each worker, or the first of a range; without --address, they listen on all interfaces",
    )
    add(
        "--encrypt", action=argparse.BooleanOptionalAction, help="TLS over TCP, keyed from the job secret (default: on)"
    )
    add("--address", metavar="HOST", help="the address to listen on")
    add("--attach-to", metavar="URL[,URL...]", help="addresses of a job's nodes to connect to, as tcp://HOST:PORT")
    add(
        "--node-ids",
        metavar="N[,N...]",
        help="a node id for each worker, or the first of a range; unique in the job (default: 0)",
    )
    add(
        "--peer-timeout",
        type=float,
        metavar="SECONDS",
        help="seconds without a message after which a node is considered dead (default: 30)",
    )
    add(
        "--max-restarts",
        type=whole_number(0),
        metavar="N",
        help="how many times in a row to restart a crashed collector or evaluator (default: 3)",
    )


def launch_options(args: argparse.Namespace) -> dict[str, Any]:
    """The launch options that were given on the command line."""
    from rlpipe.framework.router.plan import LaunchOptions

    given = {name: getattr(args, name, None) for name in LaunchOptions.model_fields}
    return {name: value for name, value in given.items() if value is not None}


def run(args: argparse.Namespace) -> None:
    from rlpipe.framework import launch

    launch(args.main, package=args.package, **launch_options(args))
