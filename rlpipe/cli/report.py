"""Write an HTML report of the learning curves, timings and settings of one or more runs."""

import argparse

from rlpipe.utils.terminal import print_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="run folders; those that differ only in seed are grouped"
    )
    parser.add_argument(
        "--out",
        metavar="FILE.html",
        help="the file to write (default: report.html in a single run's folder, else in the current one)",
    )


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.report import write_report

    print_path(write_report(args.runs, args.out))
