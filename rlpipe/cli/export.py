"""Export a run's policy as an ONNX graph or a C file that maps raw observations to valid env actions."""

import argparse

from rlpipe.cli.options import add_checkpoint_argument, add_trust_argument
from rlpipe.utils.terminal import print_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    add_checkpoint_argument(parser)
    parser.add_argument("file", metavar="FILE", help="the file to write, whose name ends in .onnx or .c")
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.trained import export

    print_path(export(args.run, args.file, checkpoint=args.checkpoint, trust=args.trust))
