"""The task: the loop that runs a list of middleware, in a session and as a node of a job.

This module is not called `task`, because `rlpipe.framework.task` is the default task.
"""

import fnmatch
import logging
import math
import os
import threading
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, SupportsIndex

import numpy as np

from rlpipe.compute.devices import choosing_by_role
from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.views import IdleEnvs
from rlpipe.framework.context import Context, Evaluation
from rlpipe.framework.core import TaskCore, unnested
from rlpipe.framework.events import Arguments, Events, Handler
from rlpipe.framework.hooks import Hooks, Role, as_role
from rlpipe.framework.overlap import overlapped
from rlpipe.framework.router import node
from rlpipe.framework.scheduler import SkipRest, check_order, run_stages
from rlpipe.framework.session.checkpoints import Checkpoint, Checkpoints
from rlpipe.framework.session.session import Session
from rlpipe.framework.session.setup import Setup
from rlpipe.policy.base import Policy
from rlpipe.run.folder import Run
from rlpipe.utils.distributed import get_rank
from rlpipe.utils.errors import UsageError
from rlpipe.utils.global_rng import keeping_global_generators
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

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A script's function travels to a worker with copies of its globals. `task` must be the worker's own."""
        return "task" if self is task else super().__reduce_ex__(protocol)

    def _reset(self, ctx: Context | None, labels: Iterable[str]) -> None:
        self._clear(ctx)
        self._labels = {labels} if isinstance(labels, str) else set(labels)
        self.session = Session(self)
        self._events = Events()
        self._streams: Counter[str] = Counter()
        self._last_step = math.inf
        self._is_async = False
        self._envs: EnvAccess | None = None
        self._gathered_from = 0  # the number of stages that `session.setup` covers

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
        with self._current(), choosing_by_role(lambda: self.has_role(Role.LEARNER)):
            try:
                yield self
            except Exception as error:
                note_out_of_memory(error)
                raise
            finally:
                self.close()

    def run(self, max_step: int | None = None) -> None:
        """Run until `finish` is set, the config's step budget is spent, or `max_step` more iterations have passed."""
        if not self.active(self._pipeline):
            raise UsageError("There is nothing to run; add middleware with task.use(...) inside `with task.start()`")
        if not self.roles and not self.router.place.alone and any(stage.role for stage in self.stages):
            raise UsageError(
                "This job has several workers, but this one has no role, so each would train by itself; "
                "call task.add_role(...) according to task.router.node_id"
            )
        # A resumed script repeats its earlier calls, and their iterations are already in the restored counter.
        self._last_step = min(self.ctx.total_step, self._last_step) + (math.inf if max_step is None else max_step)
        if self._is_async or self.setup.cfg.async_mode:
            self._overlap_collecting()
        stages, session = self.active(self._pipeline), self.session
        self._gather_setup()
        in_order = self.active(unnested(stages))
        with self._current(), _refusing_stray_skips(), session.supervise(lambda: check_order(in_order, self.ctx)):
            while not (self.finish or session.stopping) and self.ctx.total_step < self._last_step:
                self.dispatch_events()
                run_stages(stages, self.ctx)
                self.ctx.total_step += 1
                finished, self.ctx = self.ctx, self.ctx.renew()
                session.after_iteration(finished)

    def close(self) -> None:
        self._open = False
        super().close()

    def _overlap_collecting(self) -> None:
        if self.has_role(Role.LEARNER) and self.has_role(Role.COLLECTOR):
            self._pipeline = self.serial(*overlapped(self._pipeline)).stages
        elif self.has_role(Role.LEARNER):
            log.info("async_mode adds nothing here, since other nodes collect while this one learns")

    # What the run is made of, and what it keeps

    @property
    def setup(self) -> Setup:
        """The run's config, policies, envs and clock, from the `uses` of its middleware."""
        if len(self.stages) > self._gathered_from:
            self._gather_setup()
        return self.session.setup

    def _gather_setup(self) -> None:
        self.session.setup, self._gathered_from = Setup(self.stages), len(self.stages)

    @property
    def envs(self) -> EnvAccess:
        """The collector's envs, with `get_attr`, `set_attr` and `call`. A middleware may put a view in their place."""
        if self._envs is not None:
            return self._envs
        if (envs := self.setup.envs) is None:
            raise UsageError("This task has no envs; use task.envs inside a middleware, in a pipeline with a collector")
        return envs if self.has_role(Role.COLLECTOR) else IdleEnvs(envs)

    @envs.setter
    def envs(self, view: EnvAccess) -> None:
        self._envs = view

    @property
    def stop_requested(self) -> bool:
        """Whether Ctrl-C or SIGTERM has asked the run to stop. A middleware that waits should then return."""
        return bool(self.session.stop.signal)

    def output_dir(self, name: str | os.PathLike[str] | None = None) -> Path | None:
        """The folder in which to write files, or None on all processes but the learner's rank 0.

        It is the run folder if `name` is left out or equals the config's `exp_name`, and otherwise `name`.
        """
        if get_rank() != 0 or not self.has_role(Role.LEARNER):
            return None
        archive, exp_name = self.session.store.archive, Path(self.setup.cfg.exp_name)
        folder = exp_name if name is None else Path(name)
        if archive is None or folder != exp_name:
            return folder
        archive.replace_lost_folder()
        return archive.run.path

    def checkpoints(self, policy: Policy[Any], save_dir: str | os.PathLike[str] | None = None) -> Checkpoints:
        """The policy's weights files, in `ckpt/` under `output_dir(save_dir)`."""
        folder = self.output_dir(save_dir)
        run = None if folder is None else Run(folder)
        return Checkpoints(policy, run, self.session.store.archive, self.setup.description)

    def score_weights(self, saved: Checkpoint) -> Evaluation | None:
        """Have the pipeline's evaluator score saved weights in this process. Return None if it cannot."""
        with keeping_global_generators():  # so that a resumed run stays exact
            for stage in self.stages:
                if result := stage.call_hook(Hooks.score_weights, saved.weights, saved.env_step, saved.train_iter):
                    return result
        return None

    def report_evaluation(self, result: Evaluation) -> None:
        """Record an evaluation that was made outside an iteration. Inside one, set `ctx.eval_output`."""
        self.session.report_evaluation(result)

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
        return seed_sequence(self.setup.cfg.seed if seed is None else seed, purpose, *place)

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


def idle_task() -> Task:
    """Return the default task if it is free, so that a user's recipe may use `task`. Otherwise make one."""
    return task if threading.current_thread() is threading.main_thread() and not task._open else Task()


def current_task() -> Task:
    """Return the task that is running the calling middleware, or else the default task."""
    return _current.get()
