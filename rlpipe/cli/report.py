"""Compare runs: learning curves, scores with confidence intervals, timings and settings."""

import argparse

from rlpipe.utils.errors import UsageError
from rlpipe.utils.terminal import print_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="runs, or folders of them; those that differ only in seed are grouped")
    add(
        "--out",
        action="append",
        default=[],
        metavar="FILE.html",
        help="an .html, .md, .tex, .svg or .csv file; may be repeated (default: report.html, in a single RUN or here)",
    )
    add("--csv", metavar="FILE", help="also write the scores to this .csv file, one row for each group of seeds")
    add(
        "--metric",
        default="eval_return",
        metavar="NAME",
        help="the metric whose last value is a run's score (default: eval_return)",
    )


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.report.files import report

    if args.csv and not args.csv.lower().endswith(".csv"):
        raise UsageError(f"--csv is {args.csv}, but it should end in .csv")
    for path in report(args.runs, out=[*args.out, *filter(None, [args.csv])], metric=args.metric):
        print_path(path)
