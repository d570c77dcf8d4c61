"""List the presets, or print a config with all its defaults, or its pipeline."""

import argparse
import json
import sys

from rlpipe.cli.options import add_config_arguments, add_trust_argument, config_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON rather than YAML")
    parser.add_argument("--pipeline", action="store_true", help="print the middleware that `train` would run, in order")
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from rlpipe.config.compile import compile_config
    from rlpipe.config.dump import as_yaml
    from rlpipe.config.loading import presets
    from rlpipe.model.base import BundledModel
    from rlpipe.policy.registry import algorithm
    from rlpipe.utils.plain import as_data

    if not (args.config or args.algo or args.env or args.dataset or args.set or args.pipeline):
        print(json.dumps(list(presets())) if args.json else "\n".join(presets()))
        return
    cfg = compile_config(config_from(args), trust=args.trust)
    model = getattr(algorithm(cfg.policy.type), "Model", None)
    if isinstance(model, type) and issubclass(model, BundledModel):
        model.Settings.parse(cfg.policy.model).refuse_unknown_keys()
    if args.pipeline:
        from rlpipe.tools.pipeline import describe_pipeline, pipeline_table

        rows = describe_pipeline(cfg)
        text = json.dumps(rows, indent=2) if args.json else pipeline_table(rows)
    else:
        text = json.dumps(as_data(cfg), indent=2) if args.json else as_yaml(cfg).rstrip()
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))  # YAML reads these escapes back
