"""Write one HTML page of curves, times and settings for one run or several."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="run folders; those that differ only in seed are grouped"
    )
    parser.add_argument(
        "--out", metavar="FILE.html", help="default: report.html, in the folder of a single run or here"
    )


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.report import write_report

    print(write_report(args.runs, args.out))
