"""The task: the loop that runs a list of middleware, in a session and as a node of a job.

This module is not called `task`, because `rlpipe.framework.task` is the default task.
"""

import fnmatch
import logging
import math
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, cast

import numpy as np

from rlpipe.framework.context import Context
from rlpipe.framework.core import TaskCore
from rlpipe.framework.events import Arguments, Events, Handler
from rlpipe.framework.router import node
from rlpipe.framework.scheduler import Role, SkipRest, Stage, as_role, check_order, run_stages
from rlpipe.framework.session.overlap import Overlap, overlapped
from rlpipe.framework.session.session import Session
from rlpipe.utils.distributed import get_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.out_of_memory import note_out_of_memory
from rlpipe.utils.pacing import Reminder
from rlpipe.utils.seeding import seed_sequence
from rlpipe.utils.terminal import fill_closed_streams

log = logging.getLogger(__name__)

EVENTS = "events"
"""The router's channel for events."""


class Task(TaskCore):
    """Runs a pipeline of middleware over a context in a loop, until one of them sets `finish`."""

    def __init__(self) -> None:
        self._open = False
        self._reset(None, ())

    def _reset(self, ctx: Context | None, labels: Iterable[str]) -> None:
        self._clear(ctx)
        self._labels = {labels} if isinstance(labels, str) else set(labels)
        self.session = Session(self)
        self._events = Events()
        self._streams: Counter[str] = Counter()
        self._last_step = math.inf
        self._is_async, self._overlap = False, cast(Stage | None, None)

    @property
    def router(self) -> node.Router:
        """This process's links to the other nodes of its job. `is_active` is false unless it was launched."""
        return node.current

    @contextmanager
    def start(self, async_mode: bool = False, ctx: Context | None = None, labels: Iterable[str] = ()) -> Iterator[Self]:
        """Start an empty pipeline, as a context manager that closes all its middleware on exit.

        With `async_mode`, the next rollout is collected while the learner trains, as with the config's key.
        """
        if self._open:
            raise UsageError("This task has already started; use a new Task() for a run inside a run")
        if ctx is not None and not isinstance(ctx, Context):
            raise UsageError(f"ctx must be a context, such as OnlineRLContext(), not {ctx!r}")
        fill_closed_streams()
        self._reset(ctx, labels)
        self._is_async = async_mode
        self._open = True
        with self._current():
            try:
                yield self
            except Exception as error:
                note_out_of_memory(error)
                raise
            finally:
                self.close()

    def run(self, max_step: int | None = None) -> None:
        """Run until `finish` is set, the config's step budget is spent, or `max_step` more iterations have passed."""
        stages = self.active(self._pipeline)
        if not stages:
            raise UsageError("There is nothing to run; add middleware with task.use(...) inside `with task.start()`")
        if not self.roles and not self.router.place.alone and any(stage.role for stage in self._stages):
            raise UsageError(
                "This job has several workers, but this one has no role, so each would train by itself; "
                "call task.add_role(...) according to task.router.node_id"
            )
        # A resumed script repeats its earlier calls, and their iterations are already in the restored counter.
        self._last_step = min(self.ctx.total_step, self._last_step) + (math.inf if max_step is None else max_step)
        on_this_thread = self._with_overlap(stages)
        with self._current(), _refusing_stray_skips(), self.session.supervise(lambda: check_order(stages, self.ctx)):
            while not (self.finish or self.session.stopping) and self.ctx.total_step < self._last_step:
                self.dispatch_events()
                run_stages(on_this_thread, self.ctx)
                self.ctx.total_step += 1
                finished, self.ctx = self.ctx, self.ctx.renew()
                self.session.after_iteration(finished)

    def close(self) -> None:
        self._open = False
        super().close()

    def _with_overlap(self, stages: list[Stage]) -> list[Stage]:
        if not (self._is_async or self.session.settings.async_mode):
            return stages
        if not (self.has_role(Role.LEARNER) and self.has_role(Role.COLLECTOR)):
            if self.has_role(Role.LEARNER):
                log.info("async_mode adds nothing here, since other nodes collect while this one learns")
            return stages
        if self._overlap is None:
            overlap = Overlap(self.session.policies, self.collector_envs)
            self._overlap, self.queued_envs = Stage(overlap), overlap.queued_envs
            self._stages.append(self._overlap)
        return overlapped(stages, self._overlap)

    # Roles and labels

    def add_role(self, role: Role | str) -> None:
        """Give this process a role. Once it has any, it skips the middleware of other roles."""
        self.roles.add(as_role(role))
        self.router.report(roles=sorted(self.roles))

    @property
    def labels(self) -> set[str]:
        """This node's labels: those given to `start` and to the launcher, and `node.N` on a launched node."""
        router = self.router
        self._labels.update([*router.place.labels, f"node.{router.node_id}"] if router.is_active else [])
        return self._labels

    def match_labels(self, patterns: str | Iterable[str]) -> bool:
        """Whether any label matches any of these shell-style patterns."""
        return any(
            fnmatch.filter(self.labels, each) for each in ([patterns] if isinstance(patterns, str) else patterns)
        )

    # Events

    def on(self, event: str, handler: Handler) -> None:
        """Call `handler` with the event's arguments each time that `event` is emitted."""
        self._events.on(event, handler)

    def once(self, event: str, handler: Handler) -> None:
        """Call `handler` with the event's arguments the next time that `event` is emitted."""
        self._events.on(event, handler, once=True)

    def off(self, event: str, handler: Handler | None = None) -> None:
        """Remove one handler of `event`, or all."""
        self._events.off(event, handler)

    def emit(
        self, event: str, /, *args: Any, only_local: bool = False, only_remote: bool = False, **kwargs: Any
    ) -> None:
        """Call the handlers of `event` here, and on each directly linked node."""
        if self.router.is_active and not only_local:
            self.router.broadcast(EVENTS, (event, args, kwargs), meanwhile=self.dispatch_events)
        if not only_remote:
            self._events.emit(event, args, kwargs)

    def wait_for(self, event: str, timeout: float = math.inf) -> Arguments:
        """Wait for `event` and return its `(args, kwargs)`, or raise `TimeoutError` after `timeout` seconds.

        An earlier emission counts, unless another call has already returned it.
        """
        reminder = Reminder()
        while (arguments := self._events.claim(event, 0)) is None:
            if self._dispatch_one():
                continue
            self.session.stop.abandon_wait()
            if (left := timeout - reminder.waited) <= 0:
                raise TimeoutError(f"The event {event!r} did not come within {timeout} s")
            if reminder.due():
                log.info("Waiting for the event %r, for %.0f s now", event, reminder.waited)
            if self.router.is_active:
                self.router.wait([EVENTS], min(left, 0.1))
            elif arguments := self._events.claim(event, min(left, 0.1)):
                break
        return arguments

    def dispatch_events(self) -> None:
        """Handle other nodes' events. This happens between iterations and in waits, on the main thread."""
        while self._dispatch_one():
            pass

    def _dispatch_one(self) -> bool:
        if message := self.router.receive(EVENTS):
            self._events.emit(*message.value)
        return message is not None

    def seeds(self, purpose: str, seed: int | None = None) -> np.random.SeedSequence:
        """Return a `SeedSequence` that is unique to this call, rank and node. `seed` defaults to the config's.

        Call it once and save your generator's state, because a resumed run returns the same sequences again.
        """
        self._streams[purpose] += 1
        place = get_rank(), self.router.node_id, self.router.incarnation, self._streams[purpose]
        return seed_sequence(self.session.settings.seed if seed is None else seed, purpose, *place)

    @contextmanager
    def _current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


@contextmanager
def _refusing_stray_skips() -> Iterator[None]:
    try:
        yield
    except SkipRest as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        raise UsageError(f"{where} raised SkipRest outside an iteration; only a middleware's call may") from error


task = Task()
"""The default task."""

_current: ContextVar[Task] = ContextVar("task", default=task)


def current_task() -> Task:
    """Return the task that is running the calling middleware, or else the default task."""
    return _current.get()
