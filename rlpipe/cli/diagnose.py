"""Say why a run does not learn, and what to change."""

import argparse
import json
from dataclasses import asdict

from rlpipe.cli.options import add_trust_argument
from rlpipe.utils.terminal import printable, write_stderr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder")
    add("--env", metavar="ID", help="a Gymnasium id or module:Class with the run's spaces (default: the run's env)")
    add("--json", action="store_true", help="print the findings as one JSON object")
    add(
        "--try",
        dest="try_remedies",
        action="store_true",
        help="train each suggested remedy beside the unchanged settings, as a short sweep, and print the table",
    )
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.diagnose import diagnose

    result = diagnose(args.run, env=args.env, trust=args.trust, try_remedies=args.try_remedies)
    if args.json:
        write_stderr("".join(f"{line}\n" for line in [*result.skipped_lines, result.trial] if line))
        print(json.dumps({"findings": [asdict(finding) for finding in result.findings]}))
    else:
        print(printable(str(result)))
