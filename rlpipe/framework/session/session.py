"""The session, which gives every run its folder, metrics, snapshots and signal handling."""

import copy
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import torch

from rlpipe.compute.threads import torch_threads
from rlpipe.config.schema import Config
from rlpipe.envs.episode import info_values
from rlpipe.envs.infos import SUCCESS
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.framework.context import Context, Evaluation, OnlineRLContext
from rlpipe.framework.core import TaskCore
from rlpipe.framework.router import node
from rlpipe.framework.scheduler import Role
from rlpipe.framework.session.archive import Archive, folder_to_resume
from rlpipe.framework.session.declarations import HasBudget, HasConfig, HasDescription, HasEnvs, HasPolicy, HasSummary
from rlpipe.framework.session.display import Progress, log_to_stderr, time_table
from rlpipe.framework.session.fine_tuning import start_from
from rlpipe.framework.session.recovery import Snapshots
from rlpipe.framework.session.state import TaskState, named_stages
from rlpipe.policy.base import Policy, label
from rlpipe.policy.registry import locate_code
from rlpipe.run.clock import UNITS
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin, TrainCall
from rlpipe.utils.command import launched_processes
from rlpipe.utils.distributed import from_rank_zero, get_rank, in_group, on_any_rank, totals
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.imports import folders_of
from rlpipe.utils.machine import usable_cores
from rlpipe.utils.signals import Stopped, StopRequest
from rlpipe.utils.torchrun import watching_ranks

log = logging.getLogger(__name__)

_score, _length = attrgetter("score"), attrgetter("length")


@runtime_checkable
class Evaluates(Protocol):
    def closing_evaluation(self, ctx: OnlineRLContext) -> Evaluation | None: ...

    def evaluate_again(self, weights: dict[str, Any], env_step: int, train_iter: int) -> Evaluation | None: ...


class Session:
    """Manages the run folder, the step budget and snapshots, and keeps DDP ranks in sync.

    It finds the config through the task's middleware. A task whose middleware have none writes nothing.
    """

    def __init__(self, task: TaskCore) -> None:
        self._task = task
        self.resume: str | None = None
        """A run folder to continue, or `auto`. It takes the place of RLPIPE_RESUME."""
        self.train_call: TrainCall | None = None
        """How `rlpipe.train` was called, for `origin.json`."""
        self.clock = "env_step"
        """The counter that the budget, the schedules and the metrics go by: `train_iter` in an offline run."""
        self.budget: int | None = None
        self.remaining = 1.0
        """The share of the step budget that was left when this iteration began, so the last updates still move."""
        self.solved = False
        self.best: Evaluation | None = None
        """The newest of this process's evaluations with the highest return."""
        self.stop = StopRequest()
        self.stopping = False
        """Whether the run is to end here because of a signal to any rank."""
        self._policies: list[Policy[Any]] = []
        self._info_keys: list[str] = []
        self._started: set[int] = set()
        self._opened = False
        self._resumed = False
        self._ended_here = False  # whether a call of `task.run` got to its end at the present iteration
        self._archive: Archive | None = None  # on the one process that writes the folder
        self._snapshots: Snapshots | None = None  # on every rank of the learner
        self._progress: Progress | None = None
        self._earlier_seconds = self._began = 0.0

    @property
    def cfg(self) -> Any:
        return next((each.cfg for each in self._task.find(HasConfig) if isinstance(each.cfg, Config)), None)

    @property
    def settings(self) -> Config:
        """The config's top level, or the defaults where there is no config."""
        return Config.parse(self.cfg)

    @property
    def policies(self) -> list[Policy[Any]]:
        return list(dict.fromkeys(x.policy for x in self._task.find(HasPolicy) if isinstance(x.policy, Policy)))

    @cached_property
    def env(self) -> EnvDescription | None:
        """The env of the task's first collector or evaluator, or else the spaces of its dataset."""
        managers = [each.envs for each in self._task.find(HasEnvs) if isinstance(each.envs, EnvManager)]
        sources: list[EnvManager | HasDescription] = [*managers, *self._task.find(HasDescription)]
        found = (each.description for each in sources)
        return next((each for each in found if isinstance(each, EnvDescription)), None)

    @property
    def now(self) -> int:
        """The current value of the `clock` counter: env steps, or updates in an offline run."""
        return getattr(self._task.ctx, self.clock, 0)

    @property
    def run(self) -> Run | None:
        return self._archive.run if self._archive else None

    @property
    def task_settings(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The settings that decide what an evaluation measures: now, and when the run was last started."""
        return (self._archive.task, self._archive.earlier_task) if self._archive else None

    @property
    def writes_files(self) -> bool:
        return get_rank() == 0 and self._task.has_role(Role.LEARNER)

    @property
    def evaluator(self) -> Evaluates | None:
        """The learner's own evaluator. In a job, another node has that role."""
        task = self._task
        is_here = task.has_role(Role.LEARNER) and task.has_role(Role.EVALUATOR)
        return next(iter(task.find(Evaluates)), None) if is_here else None

    @property
    def wall_seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._began

    @contextmanager
    def supervise(self, check_pipeline: Callable[[], None]) -> Iterator[None]:
        """Set up and tear down one `task.run()`. Validation comes before the run folder is created."""
        task = self._task
        with ExitStack() as stack:
            if self.cfg is not None:
                stack.enter_context(log_to_stderr())
            self._policies = self.policies
            available, learns = min(torch.get_num_threads(), usable_cores()), task.has_role(Role.LEARNER)
            threads = [policy.compute_backend.threads(available, learns) for policy in self._policies]
            stack.enter_context(torch_threads(max(threads, default=available)))
            for policy in self._policies:
                stack.enter_context(policy.compute_backend.running())
                stack.enter_context(policy.live_settings.running(policy.fixed_settings))
            stack.enter_context(self.settings.in_run())
            if launched_processes() > 1 and not (in_group() or node.current.is_active):
                raise UsageError(
                    "This process is one of several that torchrun started, but each would train by itself; "
                    "put the script's work inside `with rlpipe.utils.DistContext():`"
                )
            stack.enter_context(watching_ranks(self.settings.rank_timeout))
            check_pipeline()
            self._start_middleware()
            self._info_keys = list(dict.fromkeys([*self.settings.env.info_keys, SUCCESS]))
            if self.env:
                self._info_keys += self.env.episode_keys
            self._began = time.perf_counter()
            notice = "" if node.current.is_active else "Stopping after this iteration; a second signal stops at once"
            stack.enter_context(self.stop.listening(notice))
            if self.cfg is not None and task.has_role(Role.LEARNER):
                self._open_run(stack)
            self._open_checkpoints()
            began_at = task.ctx.total_step
            try:
                yield
                self._call_hooks("on_finish", task.ctx)
                self._call_hooks("save_if_best", self.best)
                ran = self._ended_here or task.ctx.total_step > began_at or task.finish
                saves = self._snapshots and self.settings.snapshot.enabled
                is_saved = not saves or self._take_snapshot(ends=not self.stopping)
                if ran and not (self.stopping or self.solved):
                    self._evaluate_last_weights()
                self._ended_here = False
                if not is_saved:
                    raise RunError(
                        "The last snapshot could not be written, so the run can resume only from an earlier one; "
                        "its weights are under ckpt/. Free some disk space"
                    )
            except BaseException as error:
                try:
                    self._call_hooks("on_failure", error)
                finally:
                    self._conclude("stopped" if isinstance(error, KeyboardInterrupt | Stopped) else "failed", error)
                raise
            self._conclude("stopped" if self.stopping and not task.finish else "solved" if self.solved else "finished")
            totals(0)  # no rank goes on to read the summary before it is written
            if self.stopping:
                raise Stopped(self.stop.signal or signal.SIGTERM)

    def after_iteration(self, ctx: Context) -> None:
        """Sync the stop flags and episode statistics across ranks in one all-reduce, and record the iteration."""
        task, ended = self._task, getattr(ctx, "finished_episodes", ())
        due = bool(self._archive and self._snapshots and self._snapshots.due)
        sums = len(ended), sum(map(_score, ended)), sum(map(_length, ended))
        infos, info_sums = info_values(ended), list[float]()
        for key in self._info_keys if infos or in_group() else ():  # every rank must give as many numbers
            info_sums += sum(infos.get(key, ())), len(infos.get(key, ()))
        agreed = totals(bool(task.finish), self.solved, self.stop.signal, due, *sums, *info_sums)
        logged, task.logged = task.logged, []
        task.finish, self.solved, self.stopping, due = map(bool, agreed[:4])
        if isinstance(ctx, OnlineRLContext) and task.has_role(Role.LEARNER):
            self._consider(ctx.eval_output)
            if self._archive and self._progress:
                for key, total, count in zip(self._info_keys, agreed[7::2], agreed[8::2], strict=False):
                    self._archive.recorder.add_info(key, total, count)
                for name, value in logged:
                    self._archive.recorder.add_logged(name, value)
                self._archive.recorder.record(ctx, agreed[4:7], self.wall_seconds)
                self._progress.update(self.now, self._archive.recorder.latest)
        self._spend_budget()
        if due and not (task.finish or self.stopping):
            self._take_snapshot()

    def note_evaluation(self, result: Evaluation) -> None:
        """Count an evaluation that came after the last iteration."""
        self._consider(result)
        if self._archive:
            self._archive.recorder.record_evaluation(result, result.mean_return, self.wall_seconds)

    def note_saved_best(self, mean_return: float | None) -> None:
        """Have the summary describe the `best` weights that an earlier part of the run has left."""
        if self._archive:
            self._archive.recorder.best_eval_return = mean_return

    def _evaluate_last_weights(self) -> None:
        """Evaluate the final weights. This follows the last snapshot, so that it leaves no trace in a resumed run."""
        if self.evaluator and (result := self.evaluator.closing_evaluation(self._task.ctx)):
            self.note_evaluation(result)
            self._call_hooks("save_if_best", result)

    def _open_checkpoints(self) -> None:
        if not self._opened:
            self._opened = True
            self._call_hooks("open_checkpoints", self._resumed)

    def _consider(self, result: Evaluation | None) -> None:
        if result and (self.best is None or result.mean_return >= self.best.mean_return):
            self.best = result

    def _spend_budget(self) -> None:
        if self.budget is not None:
            self.remaining = max(0.0, 1 - self.now / self.budget)
            self._task.finish |= self.remaining == 0 and self._task.has_role(Role.LEARNER)
            for policy in self._policies:  # on collectors too, whose exploration may follow it
                policy.remaining = self.remaining

    def _call_hooks(self, hook: str, argument: object) -> None:
        for each in {id(stage.middleware): stage.middleware for stage in self._task.active()}.values():
            if hasattr(each, hook):
                getattr(each, hook)(argument)

    def _start_middleware(self) -> None:
        budgets = [self.settings.max_env_step, *(each.env_step_budget for each in self._task.find(HasBudget))]
        self.budget = min((budget for budget in budgets if budget is not None), default=None)
        if offline := [policy for policy in self._policies if policy.is_offline and not self._task.collector_envs]:
            if self.budget is not None:
                raise UsageError(
                    f"{label(type(offline[0]))} takes no env steps, so max_env_step would never end the run; "
                    "give --updates, or set policy.max_updates"
                )
            self.clock, self.budget = "train_iter", offline[0].settings.max_updates
        for stage in self._task.active():
            if hasattr(stage.middleware, "on_start") and id(stage.middleware) not in self._started:
                self._started.add(id(stage.middleware))
                stage.middleware.on_start(self._task)

    def _open_run(self, stack: ExitStack) -> None:
        task, settings, first_time = self._task, self.settings, self._snapshots is None
        state = TaskState(task)
        if settings.snapshot.enabled:
            state.check_policies()
        if first_time and self.writes_files:
            config = self._resolved_config()
            if not (resumed := folder_to_resume(config, self.resume)):
                self._load_initial_weights()
            fixed = [f"policy.{key}" for policy in self._policies for key in policy.fixed_settings]
            fixed += ["env.info_keys"] * any(not policy.on_policy for policy in self._policies)  # replay's columns
            origin = Origin.of_this_process(self.train_call, self._code(), config)
            self._archive = Archive(config, origin, resumed, fixed)
            self._archive.recorder.clock = self.clock
        if archive := self._archive:
            stack.enter_context(archive.run.lock())
            log.info("The run folder is %s", archive.run.path)
        if first_time:
            task.run_path, resumes = from_rank_zero((archive.run.path, archive.resumes) if archive else (None, False))
            assert task.run_path is not None
            self._snapshots = Snapshots(task.run_path, settings.snapshot, state)
            if resumes:
                self._restore(self._snapshots)
            for policy in self._policies if in_group() and not self._resumed else ():
                if policy.settings.init_from:
                    policy.load_state_dict(from_rank_zero(policy.state_dict()))
        if archive:
            stack.enter_context(archive.writing())
            unit = "step" if self.clock == "env_step" else "update"
            progress = Progress(self.now, self.budget, archive.recorder.logged, unit)
            self._progress = stack.enter_context(progress)
            if self.budget is None and settings.env.stop_value is None:
                key = "max_env_step" if self.clock == "env_step" else "policy.max_updates"
                log.info("With neither %s nor env.stop_value, this runs until a middleware or Ctrl-C ends it", key)

    def _load_initial_weights(self) -> None:
        for policy in self._policies:
            if policy.settings.init_from:
                start_from(policy.settings.init_from, policy, self.env)

    def _code(self) -> dict[str, Any] | None:
        """Where the user's modules are, for a command that is typed in another folder."""
        code, env = next(map(locate_code, self._policies), None) or {"class": None, "folders": {}}, self.settings.env
        names = env.named_code + [next(iter(x), "") if isinstance(x, dict) else x for x in self.settings.trackers]
        folders = code["folders"] | folders_of(names)
        return {**code, "folders": folders} if folders else None

    def _resolved_config(self) -> Any:
        """The config, with what a script decided outside it."""
        config = copy.deepcopy(self.cfg)
        config["max_env_step"] = self.budget if self.clock == "env_step" else None
        if self.env is not None and not config.env.env_id:
            config["env"]["env_id"] = self.env.env_id
        return config

    def _take_snapshot(self, ends: bool = False) -> bool:
        assert self._snapshots is not None
        archive = self._archive
        self._task.run_path = path = from_rank_zero(archive.run.path if archive else None)
        own = {"solved_at": self.settings.env.stop_value if self.solved else None, "ends": ends}
        recorded = {"recorder": archive and archive.recorder.state_dict(), "task": archive and archive.task}
        assert path is not None
        return self._snapshots.take(path, {**own, **recorded, "wall_seconds": self.wall_seconds})

    def _restore(self, snapshots: Snapshots) -> None:
        task, saved = self._task, snapshots.restore()
        if saved is None:
            if self._archive:
                self._archive.start_over()
                self._load_initial_weights()
            return
        self._earlier_seconds = saved["wall_seconds"]
        self._resumed, self._ended_here = True, saved["ends"]
        archive = self._archive
        if from_rank_zero(archive and saved["task"] != archive.task):
            saved["solved_at"] = None
            saved["recorder"] = saved["recorder"] and {**saved["recorder"], "best": None}
        self.solved = saved["solved_at"] is not None and saved["solved_at"] == self.settings.env.stop_value
        self._spend_budget()
        self._call_hooks("on_resume", task.ctx)
        task.finish = on_any_rank(bool(task.finish) or self.solved)
        if self._archive:
            self._archive.rewind(saved["recorder"])
            log.info("Resuming at %s %d", UNITS[self.clock].removesuffix("s"), self.now)
            if self.solved:
                log.warning("This run was already solved; to train on, change or remove env.stop_value")
            elif task.finish:
                flag = "--steps" if self.clock == "env_step" else "--updates"
                log.warning("This run had already ended; to train on, raise its budget, as with %s", flag)

    def _conclude(self, status: str, error: BaseException | None = None) -> None:
        self._earlier_seconds = seconds = self.wall_seconds
        stage_seconds = {name: stage.seconds for name, stage in named_stages(self._task).items()}
        if self._progress:
            self._progress.stop()
        snapshot_seconds = self._snapshots.seconds if self._snapshots else 0.0
        if error is None and self.writes_files:
            log.info("Where the time went:\n%s", time_table({**stage_seconds, "snapshots": snapshot_seconds}, seconds))
        if self._archive:
            more = {"wall_seconds": seconds, "stage_seconds": stage_seconds, "snapshot_seconds": snapshot_seconds}
            for each in self._task.find(HasSummary):
                more |= fields if isinstance(fields := each.summary_fields, dict) else {}
            self._archive.conclude(status, self._task.ctx, error, more)
            if isinstance(error, UsageError) and not (
                self._task.ctx.total_step or getattr(self._task.ctx, "train_iter", 0)
            ):
                self._archive.discard()
