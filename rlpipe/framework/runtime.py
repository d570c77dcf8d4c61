"""The task: a list of middleware, and the loop that runs it."""

import fnmatch
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlpipe.framework.context import Context, OnlineRLContext
from rlpipe.framework.events import Arguments, Events, Handler
from rlpipe.framework.router import node
from rlpipe.framework.scheduler import Middleware, Role, Stage, as_role, check_order, run_stages
from rlpipe.framework.session.session import Session
from rlpipe.utils.distributed import get_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.pacing import Reminder
from rlpipe.utils.seeding import seed_sequence

log = logging.getLogger(__name__)

Wrapper = Callable[[Middleware], Middleware]

EVENTS = "events"
"""The router's channel for them."""


class Task:
    """Runs its middleware over a context, again and again, until one of them sets `finish`."""

    role = Role

    def __init__(self) -> None:
        self._open = False
        self._reset(None, ())

    def _reset(self, ctx: Context | None, labels: Iterable[str]) -> None:
        self.ctx: Any = OnlineRLContext() if ctx is None else ctx
        self.finish = False
        """Set this to end the run after the present iteration."""
        self.run_path: Path | None = None
        """The job's run folder, once `run` has begun, as the process that writes it names it."""
        self._labels = {labels} if isinstance(labels, str) else set(labels)
        self.roles: set[Role] = set()
        self.session = Session(self)
        self._pipeline: list[Stage] = []
        self._stages: list[Stage] = []  # those, and the ones that are only called through a composed pipeline
        self._wrappers: list[Wrapper] = []
        self._events = Events()
        self._streams: Counter[str] = Counter()
        self._last_step = math.inf

    @property
    def router(self) -> node.Router:
        """This process's links to the other nodes of its job. `is_active` is false unless it was launched."""
        return node.current

    @contextmanager
    def start(self, async_mode: bool = False, ctx: Context | None = None, labels: Iterable[str] = ()) -> Iterator[Self]:
        """Begin with an empty pipeline. Leaving the `with` block, for any reason, closes all its middleware."""
        if async_mode:
            raise UsageError(
                "async_mode=True is not supported: middleware run in order on one thread. "
                "To overlap collecting and learning, use `rlpipe train --collectors N`."
            )
        if self._open:
            raise UsageError("This task has already started; use a new Task() for a run inside a run")
        if ctx is not None and not isinstance(ctx, Context):
            raise UsageError(f"ctx must be a context, such as OnlineRLContext(), not {ctx!r}")
        self._reset(ctx, labels)
        self._open = True
        with self._current():
            try:
                yield self
            finally:
                self.close()

    def use(self, middleware: Middleware) -> Self:
        """Append a middleware to the pipeline."""
        self._pipeline += self._adopt(middleware)
        return self

    def use_wrapper(self, wrapper: Wrapper) -> Self:
        """Run `wrapper(middleware)` in place of every middleware, whenever added. Later wrappers are outside."""
        self._wrappers.append(wrapper)
        for stage in self._stages:
            stage.call = wrapper(stage.call)
        return self

    def serial(self, *middleware: Middleware) -> "Pipeline":
        """Several middleware as one."""
        return Pipeline(self, [stage for each in middleware for stage in self._adopt(each)])

    def wrap(self, middleware: Middleware) -> "Pipeline":
        """A middleware that is wrapped, timed and closed with the rest, for another middleware to call."""
        return self.serial(middleware)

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
        with self._current(), self.session.supervise(lambda: check_order(stages, self.ctx)):
            while not (self.finish or self.session.stopping) and self.ctx.total_step < self._last_step:
                self.dispatch_events()
                run_stages(stages, self.ctx)
                self.ctx.total_step += 1
                finished, self.ctx = self.ctx, self.ctx.renew()
                self.session.after_iteration(finished)

    def close(self) -> None:
        """Close every middleware, last first, even if some fail to."""
        self._open = False
        stages, self._stages, self._pipeline = self._stages, [], []
        with ExitStack() as stack:
            for each in {id(stage.middleware): stage.middleware for stage in stages}.values():
                if hasattr(each, "close"):
                    stack.callback(each.close)

    # Roles and labels

    def add_role(self, role: Role | str) -> None:
        self.roles.add(as_role(role))
        self.router.report(roles=sorted(self.roles))

    def has_role(self, role: Role | str) -> bool:
        """A task that was given no role has them all."""
        return as_role(role) in (self.roles or Role)

    @property
    def labels(self) -> set[str]:
        """Those given to `start` and to the launcher, and `node.N` on a launched node."""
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
        self._events.on(event, handler)

    def once(self, event: str, handler: Handler) -> None:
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
        """Return the `(args, kwargs)` of `event`, which may already have come; or raise `TimeoutError`."""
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

    # What the bundled middleware ask of their task. Only `seeds` is public.

    def active(self, stages: Iterable[Stage] | None = None) -> list[Stage]:
        """The stages whose role this node has."""
        return [s for s in (self._stages if stages is None else stages) if s.role is None or self.has_role(s.role)]

    def declared(self, attribute: str, kind: type = object) -> list[Any]:
        """What the middleware of any role have for `attribute`. `kind` leaves out a user's own use of that name."""
        values = (getattr(stage.middleware, attribute, None) for stage in self._stages)
        return [value for value in values if value is not None and isinstance(value, kind)]

    def seeds(self, purpose: str, seed: int | None = None) -> np.random.SeedSequence:
        """A random stream that no other caller, rank or node gets. `seed` defaults to the config's.

        Ask once, and save your generator's state: a resumed run hands out the same streams again.
        """
        self._streams[purpose] += 1
        place = get_rank(), self.router.node_id, self.router.incarnation, self._streams[purpose]
        return seed_sequence(self.session.settings.seed if seed is None else seed, purpose, *place)

    def _adopt(self, middleware: Middleware) -> list[Stage]:
        if isinstance(middleware, Pipeline) and middleware.task is self:
            return middleware.stages
        stage = Stage(middleware)
        for wrapper in self._wrappers:
            stage.call = wrapper(stage.call)
        self._stages.append(stage)
        return [stage]

    @contextmanager
    def _current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


class Pipeline:
    """Composed middleware. Given to `task.use`, they take their places in the pipeline as if added one by one.

    Called, they run to their end, including what follows a `yield`.
    """

    def __init__(self, task: Task, stages: list[Stage]) -> None:
        self.task, self.stages = task, stages

    def __call__(self, ctx: Context) -> None:
        run_stages(self.task.active(self.stages), ctx)


task = Task()
"""The default task."""

_current: ContextVar[Task] = ContextVar("task", default=task)


def current_task() -> Task:
    """The task that is running the calling middleware."""
    return _current.get()
