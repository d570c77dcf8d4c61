"""Describe the middleware that a config's recipe gives, without running them."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework.runtime import idle_task
from rlpipe.framework.stage import Stage
from rlpipe.recipes.assembly import pipeline


def describe_pipeline(cfg: Config) -> list[dict[str, Any]]:
    """Each middleware's `name`, `role` and the first line of its docstring, with any `inner` ones."""
    with idle_task().start() as task:
        return [_describe(stage) for stage in task.serial(*pipeline(cfg)).stages]


def pipeline_table(entries: Iterable[dict[str, Any]]) -> str:
    """A line for each middleware. Inner ones are indented."""
    rows = list(_rows(entries, ""))
    width = max((len(name) for name, _, _ in rows), default=0)
    return "\n".join(f"{name:<{width}}  {role:<9}  {does}".rstrip() for name, role, does in rows)


def _describe(stage: Stage) -> dict[str, Any]:
    does = (inspect.getdoc(stage.middleware) or "").partition("\n")[0]
    return {"name": stage.name, "role": stage.role, "does": does, "inner": [_describe(each) for each in stage.inner]}


def _rows(entries: Iterable[dict[str, Any]], indent: str) -> Iterator[tuple[str, str, str]]:
    for entry in entries:
        yield indent + entry["name"], entry["role"] or "", entry["does"]
        yield from _rows(entry["inner"], indent + "  ")
