"""Write keys.md, the reference of every config key, from the schemas: `python docs/reference.py`."""

import ast
import inspect
import json
import sys
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import rlpipe.policy
from rlpipe.config import Config
from rlpipe.utils.defaults import (
    IfBudget,
    IfCloned,
    IfDiscrete,
    IfGame,
    IfRecurrent,
    IfVectors,
    ShareOfBudget,
    defaults_of,
)
from rlpipe.utils.settings import Rule, Settings

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """\
<!-- Generated: edit the schemas, then run `python docs/reference.py`. -->

# Config keys

[Configuration](configuration.md) says how to set these. An algorithm has the keys that are
[common to all](#every-algorithm), those of its kind ([off-policy](#off-policy-and-offline-algorithms) and offline
algorithms learn from a replay buffer), and those in its own table. Its table also has each shared key whose default or
meaning differs for it. `rlpipe config --algo NAME --env ID` prints them all.

A default "for vectors" applies if observations hold no image and the encoder is the bundled one.

The last column says when a key can change. A key without a mark can be changed on resume, and under `policy` also
[during a run](extending.md#changes-during-a-run).

| Mark | Meaning |
|---|---|
| start | It is read when a run starts or resumes. Changing it during the run is an error. |
| fixed | It cannot change on resume either. |
| task | It is part of the task, so after a change on resume, the `best` weights are evaluated again. |
| local | The nodes of a job may differ in it. |"""

NAMES = {bool: "bool", int: "integer", float: "number", str: "text", list: "list", dict: "mapping", type(None): "null"}
CONDITIONS = {
    IfVectors: "for vectors {}",
    IfDiscrete: "for vectors and discrete actions {}",
    IfRecurrent: "with `rnn` {}",
    IfGame: "in a game {}",
    IfCloned: "from a clone {}",
    IfBudget: "with a budget {}",
    ShareOfBudget: "with a budget, {} of that",
}
BOUNDS = {"gt": ">", "ge": "≥", "le": "≤", "lt": "<"}


class Row(NamedTuple):
    key: str
    default: str
    takes: str
    meaning: str
    marks: str


def rows(root, schema=None, prefix=""):
    """A row for each setting of the section `root`, with its subsections last."""
    schema, sections = schema or root, {}
    for name, field in schema.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Settings):
            sections[name] = field.annotation
        else:
            default = shown(field.get_default(call_default_factory=True))
            for other in defaults_of(field):
                default += "; " + CONDITIONS[type(other)].format(shown(other.value))
            values = takes(field.annotation, field.metadata)
            yield Row(prefix + name, default, values, help_for(schema, name), marks(root, prefix + name))
    for name, section in sections.items():
        yield from rows(root, section, f"{prefix}{name}.")


def shown(value):
    return f"`{json.dumps(value)}`".replace('"', "")


def marks(root, key):
    settings = Config() if root is Config else root
    rules = {"fixed": Rule.FIXED, "start": Rule.AT_START, "task": Rule.TASK, "local": Rule.LOCAL}
    found = [mark for mark, rule in rules.items() if settings.has_rule(key, rule)]
    if "fixed" in found:
        found.remove("start")
    return ", ".join(found)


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


def table(title, entries, introduction=None):
    lines = ["| Key | Default | Takes | Meaning | Marks |", "|---|---|---|---|---|"]
    lines += [f"| `{row.key}` | {row.default} | {row.takes} | {row.meaning} | {row.marks} |" for row in entries]
    return "\n\n".join(filter(None, [title, introduction, "\n".join(lines)]))


def shared_rows(tables):
    """The keys that all `tables` have, each in the form that most of them give it."""
    counts = Counter(row for each in tables for row in each)
    keys = [row.key for row in tables[0] if all(row.key in [x.key for x in each] for each in tables)]
    return [max((row for row in counts if row.key == key), key=counts.get) for key in keys]


def policy_tables():
    exported = [getattr(rlpipe.policy, name) for name in rlpipe.policy.__all__]
    algorithms = {each.names[0]: each for each in exported if getattr(each, "__dict__", {}).get("names")}
    tables = {name: list(rows(algorithms[name].Settings)) for name in sorted(algorithms)}
    off_policy = [name for name in tables if issubclass(algorithms[name].Settings, rlpipe.policy.OffPolicySettings)]

    common = shared_rows(list(tables.values()))
    yield "## Every algorithm\n\nThese keys, and those in the rest of this page, go under `policy`."
    yield table("### General", [row for row in common if not row.key.startswith(("model.", "learn."))])
    yield table("### Model", [row for row in common if row.key.startswith("model.")])
    yield table("### Learning", [row for row in common if row.key.startswith("learn.")])

    common_keys = {row.key for row in common}
    replay = [row for row in shared_rows([tables[name] for name in off_policy]) if row.key not in common_keys]
    yield table("## Off-policy and offline algorithms", replay, f"These are {', '.join(off_policy)}.")

    yield "## Each algorithm"
    for name, entries in tables.items():
        shown = common + replay if name in off_policy else common
        summary = inspect.getdoc(algorithms[name]).partition("\n")[0]
        yield table(f"### {name}", [row for row in entries if row not in shown], summary)


def page():
    general = list(rows(Config))
    run = [row for row in general if not row.key.startswith(("env.", "policy."))]
    env = [row for row in general if row.key.startswith("env.")]
    return "\n\n".join([INTRODUCTION, table("## The run", run), table("## The env", env), *policy_tables()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
