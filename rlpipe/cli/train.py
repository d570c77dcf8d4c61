"""Train an agent from a preset, a config file, or --algo with --env or --dataset."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlpipe.cli.launch import add_network_arguments, launch_options
from rlpipe.cli.options import (
    add_baseline_argument,
    add_config_arguments,
    add_trust_argument,
    add_updates_argument,
    config_from,
    whole_number,
)
from rlpipe.utils.command import launched_rank
from rlpipe.utils.numbers import readable
from rlpipe.utils.terminal import print_path, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--seed", type=whole_number(0), metavar="N", help="random seed of the run (default: the config's, else 0)"
    )
    parser.add_argument(
        "--steps",
        type=whole_number(1),
        metavar="N",
        help="env steps to train for (default: the config's; without a CONFIG, 1e6)",
    )
    add_updates_argument(parser)
    parser.add_argument("--out", metavar="DIR", help="the run folder, absent or empty (default: a new one in runs/)")
    parser.add_argument(
        "--collectors",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="number of collector processes (default: 0, so the learner's process collects)",
    )
    parser.add_argument("--resume", action="store_true", help="resume the run in --out, or start it if there is none")
    parser.add_argument(
        "--init-from", metavar="RUN", help="initialise the model from a run folder or a weights file, to fine-tune it"
    )
    add_baseline_argument(parser)
    add_trust_argument(parser)
    add_network_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.ending import add_ending
    from rlpipe.framework.session.display import log_to_stderr
    from rlpipe.tools.train import train

    config = config_from(args)
    if args.config is None and args.steps is None and args.updates is None:
        with log_to_stderr():
            add_ending(config)
    names = "seed", "steps", "updates", "out", "resume", "collectors", "init_from", "baseline", "trust"
    options = {name: getattr(args, name) for name in names}
    with verdict_unlogged():
        result = train(config, **options, **launch_options(args))
    if args.attach_to:
        print("The job has ended; its run folder is on the learner's machine")
    else:
        print_outcome(result)


@contextmanager
def verdict_unlogged() -> Iterator[None]:
    """Keep the verdict off stderr, since `print_outcome` prints it."""
    from rlpipe.tools.train import verdict_log

    verdict_log.disabled = True
    try:
        yield
    finally:
        verdict_log.disabled = False


def print_outcome(result: Any) -> None:
    if launched_rank() != 0:
        return
    from rlpipe.utils.clock import clock_of

    summary = result.summary
    best, clock = summary["best_eval_return"], clock_of([summary])
    text = f"{summary['status'].capitalize()} after {summary[clock.counter]:,} {clock.unit}s"
    text += f" in {summary['wall_seconds']:.1f} s"
    verdict = result.verdict
    if best is not None and not (verdict and verdict.scores):  # the best of many noisy scores flatters a run
        text += f"; best evaluation return {readable(best)}"
    print(text)
    if verdict:
        print(printable(str(verdict)))
    print_path(result.path)
