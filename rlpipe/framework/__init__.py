"""The task, which runs a list of middleware over a context."""

from collections.abc import Mapping
from typing import Any

from rlpipe.framework.context import Context, OnlineRLContext
from rlpipe.framework.runtime import Task, current_task, task
from rlpipe.framework.scheduler import Role, SkipRest


def init_run(cfg: Mapping[str, Any]) -> None:
    """Does nothing: a task opens its run folder by itself, at `task.run()`. DI-engine's scripts call this."""


ding_init = init_run

__all__ = ["Context", "OnlineRLContext", "Role", "SkipRest", "Task", "current_task", "ding_init", "init_run", "task"]
