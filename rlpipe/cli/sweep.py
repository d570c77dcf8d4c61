"""Train over seeds and a grid, or run a hyperparameter search. Repeat the command to resume it."""

import argparse
import re
from typing import Any

from rlpipe.cli.options import (
    add_baseline_argument,
    add_config_arguments,
    add_metric_argument,
    add_updates_argument,
    config_from,
    overrides_from,
    whole_number,
)
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.terminal import print_path, printable

_MOST_SEEDS = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, several=True)
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="the folder for all of the sweep's runs")
    add(
        "--seeds",
        type=_seeds,
        metavar="A-B[,C...]",
        help="seeds to train each grid point with, or a search's best trial, such as 0-4",
    )
    add(
        "--grid",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="a config key and its values in the grid; may be repeated",
    )
    add(
        "--search",
        action="append",
        default=[],
        metavar="KEY=RANGE",
        help="a config key and its search range: log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH or A,B; may be repeated",
    )
    add("--trials", type=whole_number(1), metavar="N", help="the number of runs in a search (default: 30)")
    add_metric_argument(parser)
    add("--steps", type=whole_number(1), metavar="N", help="env steps to train each run for")
    add_updates_argument(parser)
    add_baseline_argument(parser)
    add(
        "--jobs",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="number of parallel runs, which share the CPU cores (default: 1)",
    )
    add("--shard", type=_shard, metavar="I/N", help="train only every N-th run, as task I of a Slurm array of N tasks")


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.sweep.experiment import sweep

    overrides = overrides_from(args)
    configs = args.config or config_from(argparse.Namespace(**vars(args) | {"config": None}))
    names = "out", "seeds", "trials", "steps", "updates", "jobs", "shard", "metric", "baseline"
    options = {name: getattr(args, name) for name in names}
    grid, search = _values("--grid", args.grid), _values("--search", args.search)
    result = sweep(configs, grid=grid, search=search, overrides=overrides, **options)
    print(printable(str(result)))
    print_path(result.path)
    if failed := [name for name in result.failures if not name.startswith("trials/")]:
        raise RunError(f"{len(failed)} of the runs failed; each one's log is beside its folder")


def _values(flag: str, assignments: list[str]) -> dict[str, Any]:
    from rlpipe.config.loading import parse_assignment

    found: dict[str, Any] = {}
    for text in assignments:
        key, _, values = (part.strip() for part in text.partition("="))
        if not key or not values or key in found:
            raise UsageError(f"{flag} takes each KEY once, as in policy.learn.batch_size=32,64, not {text!r}")
        is_range = flag == "--search" and ":" in values and "," not in values
        if values.startswith("("):  # a tuple is read as a list, as with --set
            values = values.replace("(", "[").replace(")", "]")
        found[key] = values if is_range else parse_assignment(f"{key}=[{values}]")[1]
    return found


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        if not (ends := re.fullmatch(r" *([0-9]{1,18})(?:-([0-9]{1,18}))? *", part)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of seeds such as 0-4 or 1,5,9")
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        if not 0 < len(span) <= _MOST_SEEDS:
            raise argparse.ArgumentTypeError(
                f"{part} has {len(span):,} seeds; give FIRST-LAST, with 1 to {_MOST_SEEDS:,}"
            )
        seeds += span
    return seeds


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, such as 0/4")
    return int(parts[1]), int(parts[2])
