"""Continue a run from its newest snapshot."""

import argparse

from rlpipe.cli.options import add_set_argument, whole_number
from rlpipe.cli.train import print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of the run to resume")
    parser.add_argument(
        "--steps", type=whole_number(1), metavar="N", help="total env steps to train for, including those already taken"
    )
    add_set_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.loading import parse_assignment
    from rlpipe.recipes import resume

    print_outcome(resume(args.run, steps=args.steps, overrides=dict(map(parse_assignment, args.set))))
