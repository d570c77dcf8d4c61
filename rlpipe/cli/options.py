"""Arguments that several commands take."""

import argparse
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any


def whole_number(least: int) -> Callable[[str], int]:
    """Return an argparse type for integers of at least `least`, written as 1000000, 1_000_000 or 1e6."""

    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,3}([.,]000)+", text):
            raise argparse.ArgumentTypeError(f"{text!r} is ambiguous; write thousands as 100_000 or 1e5")
        try:
            number = int(text) if text.isdigit() else float(text)
            if number >= least and number % 1 == 0:
                return int(number)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")

    return parse


def add_config_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "config", nargs="*" if several else "?", metavar="CONFIG", help="a preset, or a .yaml, .json, .toml or .py file"
    )
    parser.add_argument(
        "--algo", help="an algorithm, such as ppo, dqn, sac or cql, or module:Class for your own (policy.type)"
    )
    parser.add_argument(
        "--env", metavar="ID", help="a Gymnasium id, or module:Id or module:Class for your own env (env.env_id)"
    )
    add_dataset_argument(parser)
    add_set_argument(parser)


def add_dataset_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", metavar="ID", help="a Minari id, or a CSV, Parquet, .npz or HDF5 file")


def add_updates_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--updates", type=whole_number(1), metavar="N", help="an offline algorithm's total budget of gradient updates"
    )


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config key, as in env.frame_stack=4; may be repeated",
    )


def add_baseline_argument(parser: argparse.ArgumentParser) -> None:
    text = "a function from an observation to an action, which is scored beside the run when it ends"
    parser.add_argument("--baseline", metavar="MODULE:FUNCTION", help=text)


def add_checkpoint_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="NAME", help="best, last or iteration_N (default: best, else last)")


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    text = "let a run, weights or a dataset that you did not make import and call any code that it names"
    parser.add_argument("--trust", action="store_true", help=text)


def add_metric_argument(parser: argparse.ArgumentParser) -> None:
    text = "the metric whose last value is a run's score (default: eval_return)"
    parser.add_argument("--metric", default="eval_return", metavar="NAME", help=text)


def assignments_from(args: argparse.Namespace) -> dict[str, Any]:
    """The keys and values of `--set`."""
    from rlpipe.config.loading import parse_assignment

    return dict(map(parse_assignment, args.set))


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the arguments of `add_config_arguments` change."""
    flags = {"policy.type": args.algo, "env.env_id": args.env, "policy.dataset": args.dataset}
    return {key: value for key, value in flags.items() if value} | assignments_from(args)


def config_from(args: argparse.Namespace) -> Any:
    """The config that the arguments of `add_config_arguments` describe."""
    from rlpipe.config.loading import load_config
    from rlpipe.utils.errors import UsageError

    if args.config is not None:
        return load_config(args.config, overrides_from(args))
    if not (args.algo and (args.env or args.dataset)):
        raise UsageError("Give a CONFIG (`rlpipe config` lists the presets), or both --algo and --env or --dataset")
    names = args.env or PurePath(args.dataset).stem, args.algo
    task, algo = (each.replace("/", ":").rpartition(":")[2] for each in names)
    return load_config({"exp_name": f"{task}_{algo}".lower()}, overrides_from(args))
