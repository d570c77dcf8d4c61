"""The task, which runs a list of middleware over a context, and the launcher, which runs it in many processes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from rlpipe.framework.context import Context, OnlineRLContext
    from rlpipe.framework.job import launch
    from rlpipe.framework.runtime import Task, current_task, task
    from rlpipe.framework.scheduler import Role, SkipRest
    from rlpipe.framework.session.trackers import Tracker

__all__ = [
    "Context",
    "OnlineRLContext",
    "Role",
    "SkipRest",
    "Task",
    "Tracker",
    "current_task",
    "ding_init",
    "init_run",
    "launch",
    "task",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "rlpipe.framework.context": ["Context", "OnlineRLContext"],
        "rlpipe.framework.job": ["launch"],
        "rlpipe.framework.runtime": ["Task", "current_task", "task"],
        "rlpipe.framework.scheduler": ["Role", "SkipRest"],
        "rlpipe.framework.session.trackers": ["Tracker"],
    },
)


def init_run(cfg: Mapping[str, Any]) -> None:
    """Do nothing, for DI-engine's scripts that call `ding_init`. `task.run()` creates the run folder itself."""


ding_init = init_run
