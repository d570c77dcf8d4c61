"""Export a run's policy as an ONNX graph that maps raw observations to valid env actions."""

import argparse

from rlpipe.cli.options import add_checkpoint_argument, add_trust_argument
from rlpipe.utils.terminal import print_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    add_checkpoint_argument(parser)
    parser.add_argument("file", metavar="FILE.onnx", help="the file to write")
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.tools.trained import load_policy

    print_path(load_policy(args.run, checkpoint=args.checkpoint, trust=args.trust).export(args.file))
