"""Rewrite surface.txt, the list of what users may rely on: `python tests/api/surface.py`.

It has each exported name, and those members of an exported class that the manual or the examples name in code.
"""

import argparse
import importlib
import inspect
import re
from functools import cache
from pathlib import Path
from typing import get_origin, get_overloads

from rlpipe.cli import build_parser
from rlpipe.config.keys import schema_keys
from rlpipe.config.loading import presets
from rlpipe.config.schema import Config
from rlpipe.envs import EnvManager
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.router.plan import LaunchOptions
from rlpipe.model.base import BundledModel
from rlpipe.policy import Policy

ROOT = Path(__file__).parents[2]
PIN = Path(__file__).with_name("surface.txt")
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# Their subclasses have many helpers with common names, such as `loss`, but offer users only a constructor.
BASES = (Bundled, BundledModel, EnvManager, Policy)
# Private members that share their name with something else in the manual.
COINCIDENCES = {
    "AtariEnv": {"settings"},
    "EnvAdapter": {"description", "episode_info"},
    "EnvDescription": {
        "frame",
        "frame_stack",
        "stack",
        "is_inferred",
        "mask_from_method",
        "mask_in_info",
        "masked",
        "members",
        "unscaled_space",
    },
    "RndRewardModel": {"networks", "settings"},
    "Run": {"has_config", "lock"},
    "Temperature": {"log"},
    "UpdateStep": {"module"},
}


@cache
def shown_words():
    """Each word in the manual's Python blocks and code spans, and in the examples, apart from comments."""
    code = [path.read_text(encoding="utf-8") for path in ROOT.glob("examples/*.py")]
    for page in MANUAL:
        found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```$|`([^`]+)`", page.read_text(encoding="utf-8"))
        code += [block if language.startswith("py") else span for language, block, span in found]
    without_comments = re.sub(r'(?s)""".*?"""|# [^\n]*', "", "\n".join(code))
    return set(re.findall(r"(?<![\w-])\w+", without_comments))


@cache
def exports():
    """Each exported object, by its dotted name. A module exports its `__all__`, which may come from a stub."""
    exported = {}
    for path in sorted(ROOT.glob("rlpipe/**/*.py")):
        if re.search(r"(?m)^[\w, ]*__all__ = ", path.read_text(encoding="utf-8")):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(name)
            exported |= {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    return exported


def is_exported(value):
    return any(value is each for each in exports().values())


def signature(function):
    """Each form of it, without annotations, whose text varies with the libraries' versions."""
    forms = []
    for form in map(inspect.signature, get_overloads(function) or [function]):
        public = [each for name, each in form.parameters.items() if name != "self" and not name.startswith("_")]
        bare = [each.replace(annotation=each.empty) for each in public]
        forms.append(str(form.replace(parameters=bare, return_annotation=form.empty)))
    return re.sub(r"<[^>]* at 0x\w+>", "...", " or ".join(forms))  # a default's address varies


def attributes(kind):
    """The names that rlpipe gives to a class and its instances, inherited ones included."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("rlpipe.") and "[" not in base.__name__:
            names |= {*vars(base), *inspect.get_annotations(base)}
            names |= set(re.findall(r"\bself\.(\w+)(?=[\w., ]*(?::.*)? = )", inspect.getsource(base)))
    return {name for name in names if name == "__call__" or not name.startswith("_")}


def members(kind):
    """The names that are public on a class, less those that are listed under an exported base."""
    if issubclass(kind, BASES) and kind not in BASES:
        return []
    inherited = {name for base in kind.__mro__[1:] if is_exported(base) for name in attributes(base)}
    shown = attributes(kind) & {*shown_words(), "__call__"}
    return sorted(shown - inherited - COINCIDENCES.get(kind.__name__, set()))


def class_lines(name, kind):
    constructs = inspect.isfunction(kind.__init__) and kind.__init__.__module__.startswith("rlpipe.")
    yield name + (signature(kind.__init__) if constructs else "")
    for member in members(kind):
        value = getattr(kind, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"    .{member}" + (signature(value) if is_method else "")


def python_lines():
    for name, value in exports().items():
        spellings = [each for each, other in exports().items() if other is value]
        first = min(spellings, key=lambda each: (not each.endswith(f".{getattr(value, '__name__', '')}"), len(each)))
        if first != name:
            yield f"{name} = {first}"
        elif inspect.isclass(value) and not get_origin(value):
            yield from class_lines(name, value)
        else:
            yield name + (signature(value) if inspect.isfunction(value) else "")
    yield f"rlpipe.framework.launch takes {', '.join(LaunchOptions.model_fields)}"


def commands():
    """Each command's parser, by name."""
    return next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)).choices


def command_lines():
    for name, parser in commands().items():
        yield f"rlpipe {name}"
        for action in parser._actions[1:]:
            value = "" if action.nargs == 0 else "|".join(action.choices or [action.metavar or action.dest.upper()])
            yield "    " + " ".join(filter(None, [*action.option_strings, value, "(required)" * action.required]))


def config_lines():
    yield from sorted(schema_keys(Config))
    kinds = [each for each in exports().values() if inspect.isclass(each) and issubclass(each, Policy)]
    algorithms = sorted((each for each in kinds if vars(each).get("names")), key=lambda each: each.names)
    yield f"policy.type is one of {', '.join(name for each in algorithms for name in each.names)}"
    keys = {each.names[0]: set(schema_keys(each.Settings, "policy.")) for each in algorithms}
    for key in sorted(set().union(*keys.values())):
        yield f"{key}: {' '.join(name for name in keys if key in keys[name])}"


def surface():
    sections = {"Python": python_lines(), "Commands": command_lines(), "Config keys": config_lines()}
    sections["Presets"] = presets()
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


if __name__ == "__main__":
    PIN.write_text(surface(), encoding="utf-8")
