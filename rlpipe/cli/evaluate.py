"""Evaluate a run's policy on new episodes."""

import argparse
import json

from rlpipe.cli.options import add_weights_arguments, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument(
        "--episodes", type=whole_number(1), default=10, metavar="N", help="number of episodes to evaluate (default: 10)"
    )
    parser.add_argument(
        "--env", metavar="ID", help="evaluate on this env id, which must have the same spaces as the run's env"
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


def run(args: argparse.Namespace) -> None:
    from rlpipe.framework.session.display import log_to_stderr
    from rlpipe.tools.evaluate import evaluate_run
    from rlpipe.tools.video import Video, film_run

    video = None if args.video is None else Video(args.video)
    result = evaluate_run(args.run, args.episodes, args.checkpoint, args.env, args.seed)
    if args.json:
        print(json.dumps(result))
    else:
        returns = result["returns"]
        print(
            f"Mean return {result['mean_return']:.1f} over {len(returns)} episodes "
            f"(standard deviation {result['std_return']:.1f}, min {min(returns):.1f}, max {max(returns):.1f})"
        )
    if video:
        with log_to_stderr():
            film_run(args.run, video, args.checkpoint, args.env, args.seed)
