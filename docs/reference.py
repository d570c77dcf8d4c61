"""Rewrite the reference in configuration.md from the schemas: `python docs/reference.py`."""

import ast
import inspect
import json
import sys
from collections import defaultdict
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import rlpipe.policy
from rlpipe.config.schema import RunSettings
from rlpipe.utils.settings import Settings

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- Generated from here on: edit the schemas, then run `python docs/reference.py`. -->"

NAMES = {bool: "bool", int: "integer", float: "number", str: "text", list: "list", dict: "mapping", type(None): "null"}
BOUNDS = {"gt": ">", "ge": "≥", "le": "≤", "lt": "<"}


def rows(schema, prefix=""):
    """Each setting as its key, the values that it takes, its help and its default."""
    for name, field in schema.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Settings):
            yield from rows(field.annotation, f"{prefix}{name}.")
        else:
            default = json.dumps(field.get_default(call_default_factory=True)).replace('"', "")
            yield prefix + name, takes(field.annotation, field.metadata), help_for(schema, name), default


def takes(kind, constraints=()):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return takes(arguments[0], [each for note in arguments[1:] for each in getattr(note, "metadata", ())])
    if kind is Any:
        return "any"
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if name := NAMES.get(origin or kind):
        bounds = [(sign, getattr(each, word, None)) for each in constraints for word, sign in BOUNDS.items()]
        limits = " and ".join(f"{sign} {bound}" for sign, bound in bounds if bound not in (None, 2**63))
        return "0 to 1" if limits == "≥ 0 and ≤ 1" else f"{name} {limits}".strip()
    return ", ".join(takes(argument) for argument in arguments)


def help_for(schema, name):
    """A field that only changes a default may leave its help to the base class."""
    for each in schema.__mro__:
        if text := docstrings(each.__module__).get((each.__name__, name)):
            return " ".join(text.split())
    raise SystemExit(f"{schema.__name__}.{name} has no help; put a docstring under it")


@cache
def docstrings(module):
    classes = ast.parse(inspect.getsource(sys.modules[module])).body if module.startswith("rlpipe.") else []
    return {
        (each.name, field.target.id): below.value.value
        for each in classes
        if isinstance(each, ast.ClassDef)
        for field, below in pairwise(each.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def table(title, entries):
    lines = [f"| `{key}` | {default} | {values} | {text} |" for key, values, text, default in entries]
    return "\n".join([f"### {title}", "", "| Key | Default | Takes | Meaning |", "|---|---|---|---|", *lines])


def policy_tables():
    """Each key once, under the algorithms that have it."""
    exported = [getattr(rlpipe.policy, name) for name in rlpipe.policy.__all__]
    algorithms = {each.names[0]: each for each in exported if getattr(each, "__dict__", {}).get("names")}
    defaults = defaultdict(dict)
    for name in sorted(algorithms):
        for *setting, default in rows(algorithms[name].Settings):
            defaults[tuple(setting)][name] = default
    groups = defaultdict(list)
    for setting, by_name in sorted(defaults.items(), key=lambda item: item[0][0].rpartition(".")[0]):
        groups[tuple(by_name)].append((*setting, summary(by_name)))
    for names in sorted(groups, key=lambda names: (-len(names), names)):
        which = "every algorithm" if len(names) == len(algorithms) else ", ".join(names)
        yield table(f"`policy`: {which}", groups[names])


def summary(defaults):
    """The most common default, then the exceptions."""
    users = defaultdict(list)
    for name, default in defaults.items():
        users[default].append(name)
    usual, *others = sorted(users, key=lambda default: -len(users[default]))
    return "; ".join([f"`{usual}`", *(f"{', '.join(users[other])}: `{other}`" for other in others)])


def page():
    general = [(key, values, text, f"`{default}`") for key, values, text, default in rows(RunSettings)]
    run = [row for row in general if not row[0].startswith("env.")]
    env = [(key.removeprefix("env."), *rest) for key, *rest in general if key.startswith("env.")]
    written = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return "\n\n".join([written + MARK, table("The run", run), table("`env`", env), *policy_tables()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
