"""Compare runs: learning curves, scores with confidence intervals, timings and settings."""

import argparse

from rlpipe.cli.options import add_metric_argument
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
    add_metric_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.report.files import report

    if args.csv and not args.csv.lower().endswith(".csv"):
        raise UsageError(f"--csv is {args.csv}, but it should end in .csv")
    out = [*args.out, args.csv] if args.csv else args.out
    for path in report(args.runs, out=out, metric=args.metric):
        print_path(path)
