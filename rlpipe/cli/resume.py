"""Continue a run from its newest snapshot."""

import argparse

from rlpipe.cli.options import add_dataset_argument, add_set_argument, add_updates_argument, whole_number
from rlpipe.cli.train import print_outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of the run to resume")
    parser.add_argument(
        "--steps", type=whole_number(1), metavar="N", help="total env steps to train for, including those already taken"
    )
    add_updates_argument(parser)
    add_dataset_argument(parser)
    add_set_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.loading import parse_assignment
    from rlpipe.tools.train import resume

    options = {name: getattr(args, name) for name in ("steps", "updates", "dataset")}
    print_outcome(resume(args.run, overrides=dict(map(parse_assignment, args.set)), **options))
