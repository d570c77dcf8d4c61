"""Evaluate a run's policy on new episodes."""

import argparse
import json

from rlpipe.cli.options import (
    add_checkpoint_argument,
    add_set_argument,
    add_trust_argument,
    assignments_from,
    whole_number,
)
from rlpipe.utils.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "run",
        metavar="RUN",
        help="a run folder, or with --env a function from an observation to an action, as module:function",
    )
    add_checkpoint_argument(parser)
    add("--episodes", type=whole_number(1), default=10, metavar="N", help="episodes to evaluate (default: 10)")
    add("--env", metavar="ID", help="a Gymnasium id or module:Class with the run's spaces (default: the run's env)")
    add("--seed", type=whole_number(0), default=0, metavar="N", help="random seed of the episodes (default: 0)")
    add("--video", metavar="FILE", help="record the first episode to an .mp4 or .gif file")
    add("--against", metavar="WHOM", help="a game's opponent: random (default), self, a run folder or module:function")
    add("--sample", action="store_true", help="in a game, have both runs sample their moves")
    add("--json", action="store_true", help="print the result as one JSON object")
    add_set_argument(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.evaluate import evaluate

    flags = "env", "episodes", "checkpoint", "seed", "video", "against", "sample", "trust"
    options = {name: getattr(args, name) for name in flags}
    result = evaluate(args.run, overrides=assignments_from(args), **options)
    names = ["mean_return", "std_return", "returns", "lengths"]
    if result.info:
        names.append("info")
    fields = {name: getattr(result, name) for name in names}
    fields |= {name: result.info[name] for name in ("wins", "draws", "losses") if name in result.info}
    print(json.dumps(fields) if args.json else printable(str(result)))
