"""Check an env with random actions, and report problems that would harm training."""

import argparse

from rlpipe.cli.options import add_set_argument, assignments_from
from rlpipe.utils.errors import RunError
from rlpipe.utils.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Id or module:Class")
    parser.add_argument("--seconds", type=float, default=3.0, metavar="N", help="seconds to step the env (default: 3)")
    add_set_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.check import check_env

    report = check_env(args.env, seconds=args.seconds, overrides=assignments_from(args))
    print(printable(str(report)))
    if report.errors:
        raise RunError(f"{args.env} cannot be trained on as it is")
