"""Record episodes of a run's policy, or of random play, as a Minari dataset."""

import argparse

from rlpipe.cli.options import (
    add_checkpoint_argument,
    add_set_argument,
    add_trust_argument,
    assignments_from,
    whole_number,
)
from rlpipe.utils.terminal import print_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "run",
        nargs="?",
        metavar="RUN",
        help="a run folder or a module:function; without one, actions are random and --env is needed",
    )
    add("--dataset", required=True, metavar="ID", help="the new dataset's Minari id, such as me/lander-v0")
    add("--episodes", type=whole_number(1), default=100, metavar="N", help="episodes to record (default: 100)")
    add("--epsilon", type=float, default=0.0, metavar="P", help="the probability of a random action (default: 0)")
    add("--sample", action="store_true", help="sample actions as in training (default: greedy actions)")
    add_checkpoint_argument(parser)
    add("--env", metavar="ID", help="a Gymnasium id or module:Class with the run's spaces (default: the run's env)")
    add("--seed", type=whole_number(0), default=0, metavar="N", help="random seed of the episodes (default: 0)")
    add_set_argument(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.collect import collect

    names = "dataset", "episodes", "epsilon", "sample", "checkpoint", "env", "seed", "trust"
    options = {name: getattr(args, name) for name in names}
    print_path(collect(args.run, overrides=assignments_from(args), **options))
