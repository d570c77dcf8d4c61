"""Create, resume and write the run folder, on the one process that owns it."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rlpipe.config.dump import as_yaml
from rlpipe.config.schema import Config, budget_of
from rlpipe.framework.session.changes import Changes, changes_since, task_of
from rlpipe.framework.session.recorder import Recorder
from rlpipe.framework.session.trackers import Trackers, tracker_classes
from rlpipe.run.folder import Run, is_vacant
from rlpipe.run.origin import Origin
from rlpipe.run.superseded import set_aside
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.plain import as_data
from rlpipe.utils.resuming import AUTO, RESUME_VARIABLE
from rlpipe.utils.terminal import write_stderr

log = logging.getLogger(__name__)


_MADE_AT_THE_START = {
    ".lock",
    "ckpt",
    "config.yaml",
    "metrics.jsonl",
    "origin.json",
    "snapshot",
    "summary.json",
    "tensorboard",
}


def folder_to_resume(config: dict[str, Any], resume: str | None) -> str | None:
    """The folder that `resume` or else RLPIPE_RESUME names, or None for a new run."""
    resume = resume or os.environ.get(RESUME_VARIABLE)
    if resume == AUTO:
        return None if is_vacant(Path(config["exp_name"]).expanduser()) else config["exp_name"]
    return resume


class Archive:
    """Makes a new run folder, or opens the one that `resume` names.

    `fixed` has the algorithm's own keys that cannot change on resume.
    """

    def __init__(self, cfg: Config, origin: Origin, resume: str | None, fixed: Iterable[str] = ()) -> None:
        config = as_data(cfg)
        self._config, self._origin = config, origin
        tracker_classes(config.get("trackers", ()))  # to refuse one before the folder is made
        self.resumes = bool(resume)
        self._changes: Changes = {}
        self._writing: tuple[ExitStack, int] | None = None  # and a descriptor that follows the folder's files
        if resume:
            self._run = Run.open(resume)
            self._changes = changes_since(self._run, cfg, fixed)
        else:
            self._run = Run.create(config["exp_name"], as_yaml(config))
            self._prepare()
        self.task, self.earlier_task = task_of(cfg), task_of(cfg, self._changes)
        self.recorder = Recorder(config["metrics"]["every_steps"])

    @property
    def run(self) -> Run:
        """The folder, where it is now: a run follows its folder if that is moved."""
        if self._writing and not _is_same_file(self._writing[1], self._run.metrics_path):
            self._relocate(*self._writing)
        return self._run

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the metric files open."""
        try:
            with ExitStack() as stack:
                self._open_metrics(stack)
                self.recorder.trackers = Trackers(self._run.path, self._config)
                yield
        finally:
            self._writing = None

    def rewind(self, recorder_state: dict[str, Any] | None) -> None:
        """Put the folder back as it was at the snapshot that has loaded, but with the present config."""
        run = self.run
        if run.metrics_path.exists() and run.metrics_path.stat().st_size > (recorder_state or {}).get("bytes", 0):
            set_aside([run.metrics_path], run.path, "Metrics logged after the snapshot are taken out")
        for key, (old, new) in self._changes.items():
            log.info("%s changes from %s to %s", key, old, new)
        write_atomically(run.config_path, as_yaml(self._config).encode())
        self._prepare()
        run.summary_path.unlink(missing_ok=True)
        self.recorder.rewind(recorder_state)

    def start_over(self) -> None:
        """Restart a run that died before its first snapshot. Raise `UsageError` if it had finished."""
        run = self.run
        summary = run.summary if run.summary_path.exists() else {}
        key = "max_env_step" if self.recorder.clock == "env_step" else "policy.max_updates"
        budget = self._changes.get(key, [budget_of(self._config)])[0]
        is_spent = summary.get(self.recorder.clock, 0) >= (budget or 2**63)
        ended = summary.get("status") in ("solved", "finished") or is_spent
        if ended or (run.checkpoint_dir.exists() and not run.snapshot_dir.exists()):
            raise UsageError(f"{run.path} has no snapshot to resume from; start a new run in another folder")
        log.warning("The run ended before its first snapshot, so it starts over")
        self.rewind(None)

    def conclude(self, status: str, ctx: Any, error: BaseException | None, more: dict[str, Any]) -> None:
        summary = {
            "status": status,
            "env_step": getattr(ctx, "env_step", 0),
            "train_iter": getattr(ctx, "train_iter", 0),
            "best_eval_return": self.recorder.best_eval_return,
        }
        summary |= {name: value for name, value in more.items() if name not in summary}
        if status == "failed":
            summary["error"] = f"{type(error).__name__}: {error}"
        try:
            self.recorder.flush(ctx, more["wall_seconds"])
            self.run.write_summary(summary)
        except OSError as problem:
            if error is None:
                raise
            log.error("The summary could not be written either: %s", problem)
        finally:
            if self.recorder.trackers:
                self.recorder.trackers.finish(summary)
        if status == "stopped" and self._config["snapshot"]["enabled"]:
            # Not a log line: a logging set-up must not hide it, nor wrap it.
            write_stderr(f"Stopped. To go on:\n  {self._origin.resume_command(self.run.path)}\n")

    def discard(self) -> None:
        """Delete a new run folder after a usage error in the first iteration, so that its name can be reused."""
        path = self.run.path
        if not self.resumes and {each.name for each in path.iterdir()} <= _MADE_AT_THE_START:
            for each in path.iterdir():
                shutil.rmtree(each, ignore_errors=True) if each.is_dir() else each.unlink()
            if path != Path.cwd():
                with suppress(OSError):  # it may be a mount point
                    path.rmdir()

    def _prepare(self) -> None:
        self._origin.write(self._run)
        if self._config["snapshot"]["enabled"]:
            self._run.snapshot_dir.mkdir(exist_ok=True)

    def _open_metrics(self, stack: ExitStack) -> None:
        stack.enter_context(self.recorder.opened(self._run))
        self._writing = stack, stack.enter_context(self._run.metrics_path.open("rb")).fileno()

    def _relocate(self, stack: ExitStack, descriptor: int) -> None:
        before = self._run.path
        with suppress(OSError):  # only Linux tells where an open file is
            moved = Run(Path(f"/proc/self/fd/{descriptor}").readlink().parent)
            if _is_same_file(descriptor, moved.metrics_path) and moved.config_path.exists():
                log.warning("The run folder %s has been moved; the run goes on in %s", before, moved.path)
                self._run = moved
                return
        log.warning(
            "%s has been removed or replaced during the run. The rest of the run goes to a new folder of that name, "
            "which lacks the earlier metrics",
            self._run.metrics_path if before.exists() else before,
        )
        before.mkdir(parents=True, exist_ok=True)
        write_atomically(self._run.config_path, as_yaml(self._config).encode())
        self._prepare()
        self._open_metrics(stack)


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
