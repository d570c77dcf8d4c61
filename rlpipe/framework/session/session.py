"""The session: what a task does before, between and after its iterations."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rlpipe.compute.threads import available_threads, torch_threads
from rlpipe.framework.context import Context, Evaluation, OnlineRLContext
from rlpipe.framework.core import TaskCore, distinct
from rlpipe.framework.hooks import Hooks, Role
from rlpipe.framework.router import node
from rlpipe.framework.session.display import Progress, log_to_stderr, time_table
from rlpipe.framework.session.episodes import EpisodeSums
from rlpipe.framework.session.setup import Setup
from rlpipe.framework.session.state import named_stages
from rlpipe.framework.session.store import Store
from rlpipe.utils.clock import ENV_STEPS, UPDATES
from rlpipe.utils.command import launched_processes
from rlpipe.utils.distributed import from_rank_zero, get_rank, in_group, on_any_rank, totals
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.signals import Stopped, StopRequest
from rlpipe.utils.torchrun import claim_gpu, watching_ranks

log = logging.getLogger(__name__)

_MOST_IDLE = 100_000  # iterations


class Session:
    """Calls the hooks in their order, spends the budget, and keeps DDP ranks in step."""

    def __init__(self, task: TaskCore) -> None:
        self._task = task
        self.setup = Setup(())
        self.store = Store(task)
        self.stop = StopRequest()
        self.stopping = False
        """Whether the run is to end here because of a signal to any rank."""
        self._started: set[int] = set()
        self._opened = False
        self._counters, self._idle = (0, 0), 0
        self._progress: Progress | None = None

    @contextmanager
    def supervise(self, check_pipeline: Callable[[], None]) -> Iterator[None]:
        """Set up and tear down one `task.run()`. Validation comes before the run folder is created."""
        task = self._task
        with ExitStack() as stack:
            self._prepare_process(stack)
            check_pipeline()
            self.setup.check_evaluators()
            self._start_middleware()
            self._open(stack)
            began_at = task.ctx.total_step
            try:
                yield
                self._finish(has_run=self.store.had_ended or task.ctx.total_step > began_at or task.finish)
            except BaseException as error:
                try:
                    task.call_hook(Hooks.on_failure, error)
                finally:
                    self._conclude("stopped" if isinstance(error, KeyboardInterrupt | Stopped) else "failed", error)
                raise
            if self.stopping and not task.finish:
                self._conclude("stopped")
            else:
                self._conclude("solved" if task.solved else "finished")
            totals(0)  # no rank goes on to read the summary before it is written
            if self.stopping:
                raise Stopped(self.stop.signal or signal.SIGTERM)

    def after_iteration(self, ctx: Context) -> None:
        """Sync the stop flags and episode statistics across ranks in one all-reduce, and record the iteration."""
        task, archive, snapshots = self._task, self.store.archive, self.store.snapshots
        due = bool(archive and snapshots and snapshots.due)
        result = getattr(ctx, "eval_output", None)
        if result is not None and not (get_rank() == 0 and task.has_role(Role.LEARNER)):
            result = None
        flags = bool(task.finish), bool(task.solved), self.stop.signal, due, result is not None
        sums = totals(*flags, *self._episode_sums.of(getattr(ctx, "finished_episodes", ())))
        task.finish, task.solved, self.stopping, any_due, evaluated = map(bool, sums[: len(flags)])
        episodes = sums[len(flags) :]
        if evaluated:  # every rank hears of it, or a hook that changes a setting would part them
            shared = from_rank_zero(result)
            assert shared is not None
            task.call_hook(Hooks.on_evaluation, result or shared)  # what a hook adds to its `info` is recorded
            task.finish, task.solved = map(bool, totals(bool(task.finish), bool(task.solved)))
        logged, task.logged = task.logged, []
        if isinstance(ctx, OnlineRLContext) and archive and self._progress:
            archive.recorder.record(ctx, self._episode_sums.named(episodes), logged, self.store.wall_seconds)
            self._progress.update(self.setup.clock.now(ctx), archive.recorder.latest)
        self.store.write_fingerprints()
        self._spend_budget()
        self._check_progress(ctx)
        if any_due and not (task.finish or self.stopping):
            task.call_hook(Hooks.on_snapshot, task.ctx)
            self.store.take_snapshot(self.setup)

    def report_evaluation(self, result: Evaluation) -> None:
        self._task.call_hook(Hooks.on_evaluation, result)
        if archive := self.store.archive:
            archive.recorder.record_evaluation(result, self.store.wall_seconds)

    def _prepare_process(self, stack: ExitStack) -> None:
        setup = self.setup
        if setup.has_config:
            stack.enter_context(log_to_stderr())
        available, learns = available_threads(), self._task.has_role(Role.LEARNER)
        threads = [policy.compute_backend.threads(available, learns) for policy in setup.policies]
        stack.enter_context(torch_threads(max(threads, default=available)))
        for policy in setup.policies:
            stack.enter_context(policy.compute_backend.running())
            stack.enter_context(policy.live_settings.running(policy.fixed_settings))
        stack.enter_context(setup.cfg.in_run())
        if launched_processes() > 1 and not (in_group() or node.current.is_active):
            raise UsageError(
                "This process is one of several that torchrun started, but each would train by itself; "
                "put the script's work inside `with rlpipe.utils.DistContext():`"
            )
        for policy in setup.policies:
            claim_gpu(policy.device)
        stack.enter_context(watching_ranks(setup.cfg.rank_timeout))

    def _start_middleware(self) -> None:
        self._tell_policies(self.setup.clock.remaining(self._task.ctx))
        for stage in distinct(self._task.active()):
            if id(stage.middleware) not in self._started:
                self._started.add(id(stage.middleware))
                stage.call_hook(Hooks.on_start, self._task)
        self._episode_sums = EpisodeSums(self.setup)

    def _open(self, stack: ExitStack) -> None:
        task, setup, store = self._task, self.setup, self.store
        store.start_timing()
        notice = "" if node.current.is_active else "Stopping after this iteration; a second signal stops at once"
        stack.enter_context(self.stop.listening(notice))
        resumed = setup.has_config and task.has_role(Role.LEARNER) and store.open(setup, stack)
        if resumed:
            self._go_on_from_snapshot()
        if archive := store.archive:
            stack.enter_context(archive.writing())
            clock = setup.clock
            progress = Progress(clock.now(task.ctx), clock.budget, archive.recorder.logged, clock.unit.split()[-1])
            self._progress = stack.enter_context(progress)
            if clock.budget is None and setup.cfg.env.stop_value is None:
                log.info(
                    "With neither %s nor env.stop_value, this runs until a middleware or Ctrl-C ends it", clock.key
                )
        if not self._opened:
            self._opened = True
            task.call_hook(Hooks.on_open, task.ctx, resumed)

    def _go_on_from_snapshot(self) -> None:
        task, clock = self._task, self.setup.clock
        self._spend_budget()
        task.call_hook(Hooks.on_resume, task.ctx)
        task.finish = on_any_rank(bool(task.finish or task.solved))
        self.store.rewind()
        if self.store.archive:
            log.info("Resuming at %s %d", clock.unit, clock.now(task.ctx))
            if task.solved:
                log.warning("This run was already solved; to train on, change or remove env.stop_value")
            elif task.finish:
                log.warning("This run had already ended; to train on, raise its budget, as with %s", clock.flag)

    def _spend_budget(self) -> None:
        remaining = self.setup.clock.remaining(self._task.ctx)
        self._tell_policies(remaining)
        if remaining == 0 and self._task.has_role(Role.LEARNER):
            self._task.finish = True

    def _check_progress(self, ctx: Context) -> None:
        """End a run that has a budget, but neither collects nor learns."""
        counters = ENV_STEPS.now(ctx), UPDATES.now(ctx)
        self._idle = self._idle + 1 if counters == self._counters else 0
        self._counters = counters
        if self._idle == _MOST_IDLE and self.setup.clock.budget and self._task.has_role(Role.LEARNER):
            raise RunError(
                f"{_MOST_IDLE:,} iterations in a row made no env step and no update, so the run would never end. "
                "Does a middleware skip the collector, while learning waits for policy.random_collect_size?"
            )

    def _tell_policies(self, remaining: float) -> None:
        """Schedules follow what was left when an iteration began, so the last updates still move the weights."""
        for policy in self.setup.policies:
            policy.remaining = remaining

    def _finish(self, has_run: bool) -> None:
        task, store = self._task, self.store
        task.call_hook(Hooks.on_finish, task.ctx)
        is_saved = True
        if store.snapshots and self.setup.cfg.snapshot.enabled:
            is_saved = store.take_snapshot(self.setup, ends=not self.stopping)
        # This follows the last snapshot, so that it leaves no trace in a resumed run.
        if has_run and task.has_role(Role.LEARNER) and not (self.stopping or task.solved):
            task.call_hook(Hooks.on_final_weights, task.ctx)
        store.had_ended = False
        if not is_saved:
            raise RunError(
                "The last snapshot could not be written, so the run can resume only from an earlier one; "
                "its weights are under ckpt/. Free some disk space"
            )

    def _conclude(self, status: str, error: BaseException | None = None) -> None:
        task, store = self._task, self.store
        seconds = store.stop_timing()
        stage_seconds = {name: stage.seconds for name, stage in named_stages(task).items()}
        snapshot_seconds = store.snapshots.seconds if store.snapshots else 0.0
        if self._progress:
            self._progress.stop()
        if error is None and get_rank() == 0 and task.has_role(Role.LEARNER):
            log.info("Where the time went:\n%s", time_table({**stage_seconds, "snapshots": snapshot_seconds}, seconds))
        if store.archive:
            fields = {name: value for stage in task.stages for name, value in stage.summary_fields.items()}
            times = {"wall_seconds": seconds, "stage_seconds": stage_seconds, "snapshot_seconds": snapshot_seconds}
            store.archive.conclude(status, task.ctx, error, fields | times)
