"""The `rlpipe` command. Each subcommand imports the library only when it runs, so that `--help` is instant."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from rlpipe import __version__
from rlpipe.cli import config, evaluate, export, launch, report, resume, train
from rlpipe.utils.errors import RunError, UsageError

__all__ = ["main"]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlpipe", description="Reinforcement learning as a list of middleware.")
    parser.add_argument("--version", action="version", version=f"rlpipe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {
        "train": train,
        "resume": resume,
        "eval": evaluate,
        "export": export,
        "report": report,
        "config": config,
        "launch": launch,
    }.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        args.command(args)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RunError, OSError) as error:
        if error.__cause__:
            traceback.print_exception(error.__cause__)
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return 0


def ditask() -> int:
    """`rlpipe launch`, under DI-engine's name for it."""
    return main(["launch", *sys.argv[1:]])
