"""Everything about a run that no middleware should have to ask for."""

import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlpipe.config.compile import is_compiled
from rlpipe.config.dump import as_data, as_yaml
from rlpipe.config.schema import RunSettings
from rlpipe.envs.description import EnvDescription
from rlpipe.envs.manager import EnvManager
from rlpipe.framework.context import Context, Evaluation, OnlineRLContext
from rlpipe.framework.display import Progress, log_to_stderr, time_table
from rlpipe.framework.recorder import Recorder
from rlpipe.framework.scheduler import Role, Stage
from rlpipe.policy.base import Policy
from rlpipe.policy.threads import torch_threads
from rlpipe.run.folder import Run
from rlpipe.utils.distributed import from_rank_zero, get_rank, in_group, totals
from rlpipe.utils.errors import UsageError
from rlpipe.utils.signals import Stopped, StopRequest
from rlpipe.utils.torchrun import launched_processes

if TYPE_CHECKING:
    from rlpipe.framework.runtime import Task

log = logging.getLogger(__name__)


class Supervisor:
    """Keeps the run folder, the metrics, the summary and the step budget, and has the ranks agree.

    It finds the config through the task's middleware. A task whose middleware have none writes nothing.
    """

    def __init__(self, task: "Task") -> None:
        self._task = task
        self.run: Run | None = None
        """The run folder, on the one process that writes it."""
        self.max_env_step: int | None = None
        self.remaining = 1.0
        """The share of the step budget that was left when this iteration began, so the last updates still move."""
        self.solved = False
        self.best: Evaluation | None = None
        """The newest of the evaluations with the highest return."""
        self.stop = StopRequest()
        self.stopping = False
        """Whether the run is to end here because of a signal."""
        self._started: set[int] = set()
        self._recorder: Recorder | None = None
        self._progress: Progress | None = None
        self._earlier_seconds = 0.0
        self._began = 0.0

    @property
    def cfg(self) -> Any:
        return next(filter(is_compiled, self._task.declared("cfg")), None)

    @property
    def settings(self) -> RunSettings:
        """The config's top level, or the defaults where there is no config."""
        return RunSettings.parse(self.cfg)

    @property
    def policies(self) -> list[Policy[Any]]:
        return list(dict.fromkeys(self._task.declared("policy", Policy)))

    @cached_property
    def env(self) -> EnvDescription | None:
        """The env of the task's first collector or evaluator."""
        return next((envs.description for envs in self._task.declared("envs", EnvManager)), None)

    @property
    def writes_files(self) -> bool:
        return get_rank() == 0 and self._task.has_role(Role.LEARNER)

    @property
    def wall_seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._began

    @contextmanager
    def supervise(self, check_pipeline: Callable[[], None]) -> Iterator[None]:
        """Surround one `task.run()`. Whatever can be refused is refused before the folder is made."""
        task = self._task
        with ExitStack() as stack:
            if self.cfg is not None:
                stack.enter_context(log_to_stderr())
            stack.enter_context(torch_threads(self.policies, learns=task.has_role(Role.LEARNER)))
            if launched_processes() > 1 and not (in_group() or task.router.is_active):
                raise UsageError(
                    "This process is one of several that torchrun started, but each would train by itself; "
                    "put the script's work inside `with rlpipe.utils.DistContext():`"
                )
            check_pipeline()
            self._start_middleware()
            self._began = time.perf_counter()
            if self.cfg is not None and self.writes_files:
                self._open_run(stack)
            task.run_path = from_rank_zero(task.run_path)
            notice = "" if task.router.is_active else "Stopping after this iteration; a second signal stops at once"
            stack.enter_context(self.stop.listening(notice))
            try:
                yield
                self._call_hooks("on_finish", task.ctx)
            except BaseException as error:
                self._call_hooks("on_failure", error)
                self._conclude("stopped" if isinstance(error, KeyboardInterrupt | Stopped) else "failed", error)
                raise
            interrupted = self.stopping and not task.finish
            self._conclude("stopped" if interrupted else "solved" if self.solved else "finished")
            totals(0)  # no rank goes on to read the summary before it is written
            if self.stopping:
                raise Stopped(self.stop.signal or signal.SIGTERM)

    def after_iteration(self, ctx: Context) -> None:
        """Have the ranks agree on how to go on, in one exchange, and record the iteration."""
        task, ended = self._task, getattr(ctx, "finished_episodes", ())
        sums = len(ended), sum(episode.score for episode in ended), sum(episode.length for episode in ended)
        finish, solved, signalled, *episodes = totals(bool(task.finish), self.solved, self.stop.signal, *sums)
        task.finish, self.solved, self.stopping = bool(finish), bool(solved), bool(signalled)
        if isinstance(ctx, OnlineRLContext) and task.has_role(Role.LEARNER):
            self._consider(ctx.eval_output)
            if self._recorder and self._progress:
                self._recorder.record(ctx, episodes, self.wall_seconds)
                self._progress.update(ctx.env_step, self._recorder.latest)
            self._spend_budget()

    def _spend_budget(self) -> None:
        if self.max_env_step is not None:
            self.remaining = max(0.0, 1 - getattr(self._task.ctx, "env_step", 0) / self.max_env_step)
            self._task.finish |= self.remaining == 0

    def note_evaluation(self, result: Evaluation) -> None:
        """Count an evaluation that came after the last iteration."""
        self._consider(result)
        if self._recorder:
            self._recorder.record_evaluation(result, result.mean_return, self.wall_seconds)

    def _consider(self, result: Evaluation | None) -> None:
        if result and (self.best is None or result.mean_return >= self.best.mean_return):
            self.best = result

    def _call_hooks(self, hook: str, argument: object) -> None:
        for each in {id(stage.middleware): stage.middleware for stage in self._task.active()}.values():
            if hasattr(each, hook):
                getattr(each, hook)(argument)

    def _start_middleware(self) -> None:
        budgets = [self.settings.max_env_step, *self._task.declared("env_step_budget")]
        self.max_env_step = min((budget for budget in budgets if budget is not None), default=None)
        for stage in self._task.active():
            if hasattr(stage.middleware, "on_start") and id(stage.middleware) not in self._started:
                self._started.add(id(stage.middleware))
                stage.middleware.on_start(self._task)

    def _open_run(self, stack: ExitStack) -> None:
        settings = self.settings
        if self.run is None:
            self.run = Run.create(settings.exp_name, as_yaml(self._resolved_config()))
            self._recorder = Recorder(self.run, settings.metrics.every_steps)
            self._task.run_path = self.run.path
            log.info("The run folder is %s", self.run.path)
        assert self._recorder is not None
        stack.enter_context(self._recorder.opened())
        self._progress = stack.enter_context(Progress(getattr(self._task.ctx, "env_step", 0), self.max_env_step))
        if self.max_env_step is None and settings.env.stop_value is None:
            log.info("With neither max_env_step nor env.stop_value, this runs until a middleware or Ctrl-C ends it")

    def _resolved_config(self) -> Any:
        """The config, with what a script decided outside it."""
        config = as_data(self.cfg)
        config["max_env_step"] = self.max_env_step
        if self.env is not None and not config.setdefault("env", {}).get("env_id"):
            config["env"]["env_id"] = self.env.env_id
        return config

    def _conclude(self, status: str, error: BaseException | None = None) -> None:
        ctx, seconds = self._task.ctx, self.wall_seconds
        self._earlier_seconds = seconds
        stage_seconds = {name: stage.seconds for name, stage in named(self._task.active()).items()}
        if self._progress:
            self._progress.stop()
        if error is None and self.writes_files:
            log.info("Where the time went:\n%s", time_table(stage_seconds, seconds))
        if self.run is None or self._recorder is None:
            return
        summary = {
            "status": status,
            "env_step": getattr(ctx, "env_step", 0),
            "train_iter": getattr(ctx, "train_iter", 0),
            "best_eval_return": self._recorder.best_eval_return,
            "wall_seconds": seconds,
            "stage_seconds": stage_seconds,
        }
        for fields in self._task.declared("summary_fields", dict):
            summary |= fields
        if status == "failed":
            summary["error"] = f"{type(error).__name__}: {error}"
        try:
            self._recorder.flush(ctx, seconds)
            self.run.write_summary(summary)
        except OSError as problem:
            if error is None:
                raise
            log.error("The summary could not be written either: %s", problem)


def named(stages: list[Stage]) -> dict[str, Stage]:
    """Stages by name, with `#2`, `#3`, ... on later occurrences."""
    by_name: dict[str, Stage] = {}
    for stage in stages:
        occurrence = 1 + sum(other.name == stage.name for other in by_name.values())
        by_name[stage.name if occurrence == 1 else f"{stage.name}#{occurrence}"] = stage
    return by_name
