"""Continue a run from its newest snapshot."""

import argparse

from rlpipe.cli.options import add_set_argument, whole_number
from rlpipe.cli.train import print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--steps", type=whole_number(1), metavar="N", help="the total budget of env steps, from step 0")
    add_set_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.loading import parse_assignment
    from rlpipe.recipes import resume

    print_outcome(resume(args.run, steps=args.steps, overrides=dict(map(parse_assignment, args.set))))
