"""Continue a run from its newest snapshot."""

import argparse

from rlpipe.cli.options import (
    add_baseline_argument,
    add_dataset_argument,
    add_set_argument,
    add_trust_argument,
    add_updates_argument,
    assignments_from,
    whole_number,
)
from rlpipe.cli.train import print_outcome, verdict_unlogged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of the run to resume")
    parser.add_argument(
        "--steps", type=whole_number(1), metavar="N", help="total env steps to train for, including those already taken"
    )
    add_updates_argument(parser)
    add_dataset_argument(parser)
    add_baseline_argument(parser)
    add_set_argument(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.train import resume

    options = {name: getattr(args, name) for name in ("steps", "updates", "dataset", "baseline", "trust")}
    with verdict_unlogged():
        result = resume(args.run, overrides=assignments_from(args), **options)
    print_outcome(result)
