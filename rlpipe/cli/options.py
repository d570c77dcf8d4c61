"""Arguments that several commands take."""

import argparse
import re
from collections.abc import Callable
from typing import Any


def whole_number(least: int) -> Callable[[str], int]:
    """An argument type that reads 1000000, 1_000_000 and 1e6 alike."""

    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,3}([.,]000)+", text):
            raise argparse.ArgumentTypeError(f"{text!r} is ambiguous; write thousands as 100_000 or 1e5")
        try:
            number = int(text) if text.isdigit() else float(text)
            if number >= least and number % 1 == 0:
                return int(number)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")

    return parse


def add_config_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "config", nargs="*" if several else "?", metavar="CONFIG", help="a preset, or a .yaml, .json, .toml or .py file"
    )
    parser.add_argument("--algo", help="dqn, ppo, ppg, impala, sac, td3, or module:Class for your own (policy.type)")
    parser.add_argument(
        "--env", metavar="ID", help="a Gymnasium id, or module:Id or module:Class for your own env (env.env_id)"
    )
    add_set_argument(parser)


def add_set_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; may be repeated"
    )


def add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--checkpoint", metavar="NAME", help="best, last or iteration_N (default: best, else last)")


def config_from(args: argparse.Namespace) -> Any:
    """The config that the arguments of `add_config_arguments` describe."""
    from rlpipe.config.loading import load_config, parse_assignment
    from rlpipe.utils.errors import UsageError

    if args.config is None and not (args.algo and args.env):
        raise UsageError("Give a CONFIG (`rlpipe config` lists the presets), or both --algo and --env")
    overrides = {key: value for key, value in (("policy.type", args.algo), ("env.env_id", args.env)) if value}
    overrides.update(map(parse_assignment, args.set))
    if args.config is not None:
        return load_config(args.config, overrides)
    env_name, algo = (each.replace("/", ":").rpartition(":")[2] for each in (args.env, args.algo))
    return load_config({"exp_name": f"{env_name}_{algo}".lower()}, overrides)
