"""Log metrics from the context of each iteration."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from numbers import Real
from typing import Any

from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.session.trackers import Trackers
from rlpipe.run.folder import Run
from rlpipe.run.metrics import Means, MetricsWriter
from rlpipe.utils.clock import Clock
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)

_OWN_NAMES = {"env_step", "train_iter", "wall_seconds", "episode_return", "episode_length", "policy_lag"}
_OWN_NAMES |= {"eval_return", "eval_return_std", "eval_length"}


class Recorder:
    """Writes a row of metrics for each evaluation, and a row of means every `every_steps` of the run's clock."""

    def __init__(self, clock: Clock, every_steps: int) -> None:
        self._due = Every(every_steps)
        self._clock = clock
        self._means = Means()
        self._keep: int | None = None
        self._renamed: set[str] = set()
        self.trackers: Trackers | None = None
        self.highest_return: float | None = None
        self.latest: dict[str, float] = {}
        """The newest value of each metric."""
        self.logged: dict[str, None] = {}
        """The names that middleware have given to `task.log`."""

    @contextmanager
    def opened(self, run: Run) -> Iterator[None]:
        keep, self._keep = self._keep, None
        with closing(MetricsWriter(run, keep, self._clock.counter)) as self._writer:
            yield

    def state_dict(self) -> dict[str, Any]:
        progress = {"last_row": self._due.last, "totals": self._means.totals, "latest": self.latest}
        return {"bytes": self._writer.sync(), "best": self.highest_return, **progress}

    def rewind(self, state: dict[str, Any] | None) -> None:
        """Go back to `state`, or to the start. Later rows are dropped when the files are next opened."""
        self._keep = state["bytes"] if state else 0
        if state:
            self.highest_return, self.latest = state["best"], state["latest"]
            self._due.last, self._means.totals = state["last_row"], state["totals"]

    def record(
        self,
        ctx: OnlineRLContext,
        episodes: Mapping[str, tuple[float, float]],
        logged: Iterable[tuple[str, float]],
        seconds: float,
    ) -> None:
        """Record one iteration. `episodes` has the total and the count of each metric of all ranks' ended episodes."""
        if ctx.eval_output is not None:
            self.record_evaluation(ctx.eval_output, seconds)
        elif ctx.eval_value is not None:
            self._write_evaluation(ctx, {"eval_return": float(ctx.eval_value)}, seconds)
        for name, (total, count) in episodes.items():
            self._means.add(name, total, count)
            if name == "episode_return":
                self.latest.setdefault(name, total / count)  # something to show before the first row
        for name, value in logged:
            self._means.add(self._user_name(name), value)
            self.logged[self._user_name(name)] = None
        if ctx.policy_lag is not None:
            self._means.add("policy_lag", ctx.policy_lag)
        for metrics in (ctx.train_output, ctx.collect_kwargs):
            for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
                if type(value) is float or isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                    self._means.add(self._user_name(name), float(value))
        if self._due(self._clock.now(ctx)):
            self.flush(ctx, seconds)

    def flush(self, ctx: Any, seconds: float) -> None:
        if means := self._means.take():
            self._write(ctx, means, seconds)

    def record_evaluation(self, result: Evaluation, seconds: float) -> None:
        self._write_evaluation(result, result.metrics, seconds)

    def _write_evaluation(self, counters: Evaluation | OnlineRLContext, row: dict[str, float], seconds: float) -> None:
        self._write(counters, row, seconds)
        if self.highest_return is None or row["eval_return"] > self.highest_return:
            self.highest_return = row["eval_return"]

    def _user_name(self, name: str) -> str:
        if name not in _OWN_NAMES:
            return name
        if name not in self._renamed:
            self._renamed.add(name)
            log.warning("The run has its own metric %s, so yours is recorded as user/%s", name, name)
        return f"user/{name}"

    def _write(self, counters: Any, values: dict[str, float], seconds: float) -> None:
        self.latest |= values
        self._writer.write(counters.env_step, counters.train_iter, {**values, "wall_seconds": round(seconds, 3)})
        if self.trackers:
            step = self._clock.now(counters)
            self.trackers.log(step, {**values, "train_iter": counters.train_iter, "wall_seconds": seconds})
