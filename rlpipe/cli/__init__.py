"""The `rlpipe` command. Each subcommand imports the library only when it runs, so that `--help` is instant."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence

from rlpipe import __version__
from rlpipe.cli import check, collect, config, diagnose, evaluate, export, launch, report, resume, sweep, train
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.out_of_memory import note_out_of_memory
from rlpipe.utils.terminal import StderrHandler, fill_closed_streams, write_stderr


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlpipe", description="Reinforcement learning as a list of middleware.")
    parser.add_argument("--version", action="version", version=f"rlpipe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in {
        "train": train,
        "resume": resume,
        "sweep": sweep,
        "eval": evaluate,
        "diagnose": diagnose,
        "export": export,
        "collect": collect,
        "report": report,
        "check": check,
        "config": config,
        "launch": launch,
    }.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `rlpipe` command with `argv` (by default `sys.argv[1:]`), and return its exit status."""
    fill_closed_streams()
    logging.lastResort = StderrHandler(logging.WARNING)
    args = build_parser().parse_args(argv)
    try:
        args.command(args)
    except UsageError as error:
        write_stderr(f"error: {error}\n")
        return 2
    except BrokenPipeError:  # a reader such as `head` has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if not (isinstance(error, RunError | OSError) or note_out_of_memory(error)):
            raise
        if error.__cause__:
            write_stderr("".join(traceback.format_exception(error.__cause__)))
        write_stderr("\n".join([f"error: {str(error) or type(error).__name__}", *getattr(error, "__notes__", ()), ""]))
        return 1
    except KeyboardInterrupt:
        write_stderr("Stopped.\n")
        return 130
    finally:
        write_stderr("")
    return 0


def ditask() -> int:
    """Run `rlpipe launch`. `ditask` is DI-engine's name for that command."""
    return main(["launch", *sys.argv[1:]])
