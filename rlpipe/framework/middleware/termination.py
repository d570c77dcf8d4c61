"""Ending a run at a budget."""

from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.utils.errors import UsageError


class termination_checker(Bundled):
    """Ends the run at `max_env_step` env steps or `max_train_iter` updates. Schedules anneal over `max_env_step`."""

    def __init__(self, max_env_step: float | None = None, max_train_iter: float | None = None) -> None:
        for name, limit in (("max_env_step", max_env_step), ("max_train_iter", max_train_iter)):
            if limit is not None and not (isinstance(limit, int | float) and 1 <= limit < float("inf")):
                raise UsageError(f"{name} must be a number of at least 1, or None for no limit, not {limit!r}")
        self.uses = Uses(max_env_step=None if max_env_step is None else int(max_env_step))
        self._max_train_iter = max_train_iter

    def __call__(self, ctx: OnlineRLContext) -> None:
        for counter, limit in ((ctx.env_step, self.uses.max_env_step), (ctx.train_iter, self._max_train_iter)):
            if limit is not None and counter >= limit:
                current_task().finish = True

    def on_resume(self, ctx: OnlineRLContext) -> None:
        self(ctx)
