"""Evaluate a run's policy on new episodes."""

import argparse
import json

from rlpipe.cli.options import add_set_argument, add_weights_arguments, whole_number
from rlpipe.utils.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument(
        "--episodes", type=whole_number(1), default=10, metavar="N", help="number of episodes to evaluate (default: 10)"
    )
    parser.add_argument(
        "--env", metavar="ID", help="a Gymnasium id or module:Class with the run's spaces (default: the run's env)"
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="random seed of the evaluation episodes (default: 0)",
    )
    parser.add_argument("--video", metavar="FILE", help="record the first episode to an .mp4 or .gif file")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    add_set_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.loading import parse_assignment
    from rlpipe.tools.evaluate import evaluate

    options = {name: getattr(args, name) for name in ("env", "episodes", "checkpoint", "seed", "video")}
    result = evaluate(args.run, overrides=dict(map(parse_assignment, args.set)), **options)
    names = "mean_return", "std_return", "returns", "lengths", *["info"] * bool(result.info)
    print(json.dumps({name: getattr(result, name) for name in names}) if args.json else printable(str(result)))
