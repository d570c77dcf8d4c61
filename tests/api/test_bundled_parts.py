"""The bundled middleware and recipes use public names only, so a user's own can do all that they do."""

import ast
import importlib

from rlpipe.framework import Task
from rlpipe.policy import Policy
from tests.api.surface import ROOT, is_exported, members

PACKAGES = ("rlpipe.framework.middleware", "rlpipe.recipes")

EXCHANGE = "rlpipe.framework.middleware.exchange"
"""It speaks the router's protocol, so it may also import all of `rlpipe.framework.router`."""
ALLOWED = {
    EXCHANGE: {
        "EVENTS",  # the router's channel for events, which wake a waiting node
        "IdleEnvs",  # the learner's log of changes to the collectors' envs
        "task.logged",  # a collector's metrics travel with its report
        "as_data",
        "redacted",  # with `flattened`, the settings that two nodes compare
        "flattened",
    },
    # This finds a recipe and completes its list. It is no recipe itself, and users call it as `recipes.pipeline`.
    "rlpipe.recipes.assembly": {"Pipeline", "Stage", "overlapped", "algorithm", "as_name"},
}


def bundled_modules():
    """Each module's package of PACKAGES, its name and its syntax tree."""
    for package in PACKAGES:
        folder = ROOT.joinpath(*package.split("."))
        for path in sorted(folder.rglob("*.py")):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            yield package, name, ast.parse(path.read_text(encoding="utf-8"))


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def is_allowed(module, name):
    return any(is_within(module, where) and name in names for where, names in ALLOWED.items())


def private_imports(package, module, tree):
    """The names that it takes from outside its package, and that no public module exports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if is_within(alias.name, "rlpipe"))
        if not isinstance(node, ast.ImportFrom) or not is_within(node.module, "rlpipe"):
            continue
        if is_within(node.module, package):
            continue
        if is_within(module, EXCHANGE) and is_within(node.module, "rlpipe.framework.router"):
            continue
        for alias in node.names:
            if f"{node.module}.{alias.name}" in PACKAGES:
                exported = importlib.import_module(f"{node.module}.{alias.name}").__all__
                yield from sorted(attributes_used(tree, {alias.asname or alias.name}) - set(exported))
            elif not is_exported(getattr(importlib.import_module(node.module), alias.name)):
                yield alias.name


def attributes_used(tree, holders):
    """The attributes that the code uses on any of `holders`, which are expressions such as `self.task`."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if ast.unparse(node.value) in holders}


def private_members(tree):
    """The members of a task or a policy that it uses, and that the manual does not show."""
    of_task = attributes_used(tree, {"task", "self.task", "self._task", "current_task()"})
    of_policy = attributes_used(tree, {"policy", "self.policy", "self._policy", "policy_of(policy)", "kind"})
    yield from (f"task.{name}" for name in sorted(of_task - set(members(Task))))
    yield from (f"policy.{name}" for name in sorted(of_policy - set(members(Policy))))


def test_they_import_only_exported_objects():
    private = [
        f"{module}: {name}"
        for package, module, tree in bundled_modules()
        for name in private_imports(package, module, tree)
        if not is_allowed(module, name)
    ]
    assert private == []


def test_they_use_only_the_public_members_of_a_task_and_a_policy():
    private = [
        f"{module}: {name}"
        for _, module, tree in bundled_modules()
        for name in private_members(tree)
        if not is_allowed(module, name)
    ]
    assert private == []


def test_each_allowed_name_is_still_needed():
    for where, names in ALLOWED.items():
        needed = set()
        for package, module, tree in bundled_modules():
            if is_within(module, where):
                needed |= {*private_imports(package, module, tree), *private_members(tree)}
        assert names <= needed
