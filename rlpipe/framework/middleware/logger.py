"""Logging of losses and evaluations to stderr."""

import logging
import time
from collections.abc import Iterator

from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.utils.numbers import readable
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)


class online_logger(Bundled):
    """Logs each evaluation, and the losses every `train_show_freq` updates or else every few seconds.

    The run's metrics are written with or without it, each with both counters, so `record_train_iter` has no effect.
    """

    def __init__(self, record_train_iter: bool = False, train_show_freq: int | None = None) -> None:
        self._by_updates = train_show_freq is not None
        self._due = Every(train_show_freq) if self._by_updates else Every(5, last=-1)

    def on_resume(self, ctx: OnlineRLContext) -> None:
        if not self._by_updates:
            self._due.last = -1  # the snapshot has a time from another process

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        yield
        if ctx.eval_value is not None:
            log.info("step %d  evaluation returned %s", (ctx.eval_output or ctx).env_step, readable(ctx.eval_value))
        if ctx.train_output and self._due(ctx.train_iter if self._by_updates else int(time.monotonic())):
            log.info("step %d  update %d  %s", ctx.env_step, ctx.train_iter, format_metrics(ctx.train_output))


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
