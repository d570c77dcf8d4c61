"""`async_mode`: collecting the next rollout on a second thread, while the learner trains on this one.

Both sides meet at the end of every iteration. So the lag is always one iteration, whichever side is faster, and
between iterations, where snapshots are taken, nothing runs.
"""

import copy
import logging
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any

from rlpipe.compute.capture.captured import before_recording
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.views import QueuedEnvs
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.scheduler import Role, SkipRest, Stage, run_stages
from rlpipe.framework.session.state import savable
from rlpipe.policy.base import Policy
from rlpipe.policy.lagging import LaggingCopy, Sideline, sideline
from rlpipe.utils import arrays
from rlpipe.utils.distributed import apart_from_ranks, totals
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_SWITCH_SECONDS = 2e-4  # Python's default of 5 ms is how long an env that has answered may wait for the GIL
_GRACE_SECONDS = 5.0
_COUNTED = ("env_step", "env_episode")


def overlapped(stages: Sequence[Stage], overlap: Stage) -> list[Stage]:
    """The stages of the main thread. The collector's, and any without a role between them, go to `overlap`."""
    places = [index for index, stage in enumerate(stages) if stage.role is Role.COLLECTOR]
    if not places:
        raise UsageError("async_mode overlaps the middleware whose role is collector, but this pipeline has none")
    learners = (index for index in range(places[0], len(stages)) if stages[index].role is Role.LEARNER)
    learning = next(learners, len(stages))
    between = range(places[0], max(index for index in places if index < learning))
    aside = [x for index, x in enumerate(stages) if index in places or (x.role is None and index in between)]
    assert isinstance(overlap.middleware, Overlap)
    overlap.middleware.stages = aside
    return [*stages[: places[0]], overlap, *(stage for stage in stages[places[0] :] if stage not in aside)]


class Overlap:
    """Replaces the collector in the pipeline: it delivers the finished rollout, and starts collecting the next."""

    name = "waiting for the collector"
    writes = ()

    def __init__(self, policies: Sequence[Policy[Any]], envs: EnvManager | None) -> None:
        self.stages: list[Stage] = []
        self._copies = [LaggingCopy(policy) for policy in policies]
        self._in_hand: dict[str, Any] | None = None
        self._thread = _SideThread()
        self.queued_envs = QueuedEnvs(envs, self._thread.done) if envs else None
        self._side = Sideline({})
        self._reported: set[str] = set()

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        try:
            if self._in_hand is None:
                self._begin(ctx, 0)
                self._finish()
            assert self._in_hand is not None
            rollout, self._in_hand = self._in_hand, None
            self._hand_over(ctx, rollout)
            self._begin(ctx, 1)
            with ExitStack() as stack:
                stack.callback(sys.setswitchinterval, sys.getswitchinterval())
                sys.setswitchinterval(_SWITCH_SECONDS)
                stack.callback(before_recording.reset, before_recording.set(self._thread.done.wait))
                if not rollout["skips"]:
                    yield
                self._finish()
        except BaseException:
            self._abandon()
            raise
        if rollout["skips"]:
            raise SkipRest

    def state_dict(self) -> dict[str, Any]:
        in_hand = self._in_hand and {
            **self._in_hand,
            "fields": savable(self._in_hand["fields"], "ctx.", self._reported),
        }
        return {"in_hand": in_hand, "copies": [each.state_dict() for each in self._copies]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_hand = state["in_hand"]
        for each, saved in zip(self._copies, state["copies"], strict=True):
            each.load_state_dict(saved)

    def close(self) -> None:
        self._thread.close()

    def _begin(self, ctx: OnlineRLContext, ahead: int) -> None:
        own = copy.copy(ctx)
        own.total_step += ahead
        own.trajectories, own.finished_episodes, own.collect_kwargs = None, [], dict(ctx.collect_kwargs)
        kept = _kept_data(ctx)
        vars(own).update({name: copy.deepcopy(getattr(ctx, name)) for name in kept})
        self._side = Sideline({id(each.source): each.refreshed() for each in self._copies})
        self._thread.start(partial(self._collect, own, kept, self._side))

    def _collect(self, ctx: OnlineRLContext, kept: dict[str, int], side: Sideline) -> None:
        """This runs on the second thread, with its own copies of the context variables."""
        before, reached_the_end = dict(vars(ctx)), list[object]()
        sideline.set(side)
        apart_from_ranks.set(True)
        before_recording.set(None)
        with ExitStack() as stack:
            for policy in side.copies.values():
                stack.enter_context(policy.compute_backend.running())
            run_stages([*self.stages, Stage(reached_the_end.append)], ctx)
        fields = {name: value for name, value in vars(ctx).items() if value is not before.get(name, before)}
        fields |= {"finished_episodes": ctx.finished_episodes, "collect_kwargs": ctx.collect_kwargs}
        fields |= {name: getattr(ctx, name) for name, now in _kept_data(ctx).items() if now != kept.get(name)}
        counts = [fields.pop(name, before[name]) - before[name] for name in _COUNTED]
        self._in_hand = {"fields": fields, "counts": counts, "train_iter": ctx.train_iter, "skips": not reached_the_end}
        self._in_hand["kept_before"] = {name: checksum for name, checksum in kept.items() if name in fields}

    def _hand_over(self, ctx: OnlineRLContext, rollout: dict[str, Any]) -> None:
        fields = dict(rollout["fields"])
        for name, before in rollout["kept_before"].items():
            if _kept_data(ctx).get(name) != before:
                raise UsageError(
                    f"Under async_mode, both the collector's and the learner's side have changed ctx.{name}, so one "
                    "change would be lost; give each side a field of its own"
                )
        ctx.keep(*fields.pop("_kept", ()))
        vars(ctx).update(fields)
        for name, count in zip(_COUNTED, totals(*rollout["counts"]), strict=True):
            setattr(ctx, name, getattr(ctx, name) + int(count))
        ctx.policy_lag = ctx.train_iter - rollout["train_iter"]

    def _finish(self) -> None:
        self._thread.join()
        if self.queued_envs:
            self.queued_envs.flush()

    def _abandon(self) -> None:
        """The envs are about to be closed, so have the collector leave them after its present step."""
        self._side.is_cancelled = True
        if not self._thread.done.wait(_GRACE_SECONDS):
            log.warning("The collector has not stopped within %g s; the run ends without it", _GRACE_SECONDS)
        elif self.queued_envs:
            with suppress(UsageError):  # the first error is the one to report
                self.queued_envs.flush()


def _kept_data(ctx: OnlineRLContext) -> dict[str, int]:
    """A checksum of each kept field that is data."""
    checksums = {}
    for name in ctx.state_dict().keys() - {*ctx.counters, "_kept"}:
        with suppress(UsageError):
            checksums[name] = zlib.crc32(b"".join(arrays.encode(getattr(ctx, name))))
    return checksums


class _SideThread:
    """One thread for the whole run, since some simulators must stay on one. A hung env does not keep Python alive."""

    def __init__(self) -> None:
        self.done = Event()
        self.done.set()
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._error: BaseException | None = None
        Thread(target=self._serve, name="rlpipe-collect", daemon=True).start()

    def start(self, work: Callable[[], None]) -> None:
        self._error = None
        self.done.clear()
        self._work.put(partial(copy_context().run, work))

    def join(self) -> None:
        self.done.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while work := self._work.get():
            try:
                work()
            except BaseException as error:
                self._error = error
            finally:
                self.done.set()
