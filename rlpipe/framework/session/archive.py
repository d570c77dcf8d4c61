"""Create, resume and write the run folder, on the one process that owns it."""

import copy
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rlpipe.config.dump import as_yaml
from rlpipe.config.schema import Config
from rlpipe.framework.session.changes import Changes, changes_since, differences, task_of
from rlpipe.framework.session.recorder import Recorder
from rlpipe.framework.session.setup import Setup
from rlpipe.framework.session.trackers import Trackers, tracker_classes
from rlpipe.policy.registry import locate_code
from rlpipe.run.folder import Run
from rlpipe.run.origin import Origin, TrainCall
from rlpipe.run.resuming import Resumption
from rlpipe.run.superseded import set_aside
from rlpipe.utils.clock import ENV_STEPS
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.imports import folders_of
from rlpipe.utils.plain import as_data, refuse_unstorable
from rlpipe.utils.secrets import redacted_message, secrets_in
from rlpipe.utils.settings import is_under
from rlpipe.utils.terminal import write_stderr

log = logging.getLogger(__name__)


_MADE_AT_THE_START = {
    ".lock",
    "ckpt",
    "config.yaml",
    "fingerprints.json",
    "metrics.jsonl",
    "origin.json",
    "snapshot",
    "summary.json",
    "tensorboard",
}


class Archive:
    """Makes a new run folder, or opens the one that `resumption` names."""

    def __init__(self, setup: Setup, train_call: TrainCall | None, resumption: Resumption) -> None:
        resume = resumption.resolve(setup.cfg.exp_name)
        itself = resume and str(Path(resume).expanduser().resolve())
        earlier_runs = [(name, folder) for name, folder in resumption.earlier_runs if folder != itself]
        cfg = _resolved_config(setup)
        self._config, self._clock = as_data(cfg), setup.clock
        self._origin = Origin.of_this_process(train_call, _locate_code(setup), self._config, earlier_runs)
        tracker_classes(self._config["trackers"])  # to refuse one before the folder is made
        self.resumes = bool(resume)
        self._changes: Changes = {}
        self._writing: tuple[ExitStack, int] | None = None  # and a descriptor of the open metrics file
        if resume:
            self.run = Run.open(resume)
            if not resumption.is_named:
                _check_same_settings(self.run, cfg, setup.clock.key)
            self._changes = changes_since(self.run, cfg, _fixed_keys(setup))
            _check_arguments(cfg, self._changes)
        else:
            _check_arguments(cfg)
            self.run = Run.create(cfg.exp_name, as_yaml(self._config), bool(secrets_in(self._config)))
            self._prepare()
        self.task, self.earlier_task = task_of(cfg), task_of(cfg, self._changes)
        self.recorder = Recorder(setup.clock, cfg.metrics.every_steps)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep the metric files open."""
        try:
            with ExitStack() as stack:
                self._open_metrics(stack)
                self.recorder.trackers = Trackers(self.run.path, self._config)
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
        self._write_config()
        self._prepare()
        run.summary_path.unlink(missing_ok=True)
        self.recorder.rewind(recorder_state)

    def start_over(self) -> None:
        """Restart a run that died before its first snapshot. Raise `UsageError` if it had finished."""
        run = self.run
        summary = run.summary if run.summary_path.exists() else {}
        budget = self._changes.get(self._clock.key, [self._clock.budget])[0]
        is_spent = budget is not None and summary.get(self._clock.counter, 0) >= budget
        ended = summary.get("status") in ("solved", "finished") or is_spent
        if ended or (run.checkpoint_dir.exists() and not run.snapshot_dir.exists()):
            raise UsageError(f"{run.path} has no snapshot to resume from; start a new run in another folder")
        log.warning("The run ended before its first snapshot, so it starts over")
        self.rewind(None)

    def conclude(self, status: str, ctx: Any, error: BaseException | None, more: dict[str, Any]) -> None:
        """Write the last metrics and `summary.json`. `more` has the times, and the fields of middleware."""
        counters = {name: getattr(ctx, name, 0) for name in ("env_step", "train_iter")}
        own = {"status": status, **counters}
        summary = own | {"best_eval_return": self.recorder.highest_return} | more | own
        if status == "failed":
            summary["error"] = redacted_message(
                f"{type(error).__name__}: {error}", [self._config, self._origin.command]
            )
        try:
            self.replace_lost_folder()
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
        if isinstance(error, UsageError) and not (ctx.total_step or counters["train_iter"]):
            self._discard()

    def replace_lost_folder(self) -> None:
        """If the folder has been removed or moved during the run, make a new one in its place."""
        if self._writing is None or _is_same_file(self._writing[1], self.run.metrics_path):
            return
        log.warning(
            "%s has been removed, moved or replaced during the run. The rest of the run goes to a new folder of that "
            "name, which lacks the earlier metrics",
            self.run.metrics_path if self.run.path.exists() else self.run.path,
        )
        self.run.path.mkdir(parents=True, exist_ok=True)
        self._write_config()
        self._prepare()
        self._open_metrics(self._writing[0])

    def _discard(self) -> None:
        """Delete a new run folder after a usage error in the first iteration, so that its name can be reused."""
        path = self.run.path
        if not self.resumes and {each.name for each in path.iterdir()} <= _MADE_AT_THE_START:
            for each in path.iterdir():
                if each.is_dir():
                    shutil.rmtree(each, ignore_errors=True)
                else:
                    with suppress(PermissionError):  # Windows cannot delete a file that is open
                        each.unlink()
            if path != Path.cwd():
                with suppress(OSError):  # it may be a mount point
                    path.rmdir()

    def _write_config(self) -> None:
        write_atomically(self.run.config_path, as_yaml(self._config).encode(), private=bool(secrets_in(self._config)))

    def _prepare(self) -> None:
        self._origin.write(self.run)
        if self._config["snapshot"]["enabled"]:
            self.run.snapshot_dir.mkdir(exist_ok=True)

    def _open_metrics(self, stack: ExitStack) -> None:
        stack.enter_context(self.recorder.opened(self.run))
        self._writing = stack, stack.enter_context(self.run.metrics_path.open("rb")).fileno()


def _resolved_config(setup: Setup) -> Config:
    """The config, with what a script decided outside it."""
    cfg = copy.deepcopy(setup.cfg)
    cfg.max_env_step = setup.clock.budget if setup.clock.key == ENV_STEPS.key else None
    if setup.description is not None and not cfg.env.env_id:
        cfg.env.env_id = setup.description.env_id
    return cfg


def _check_arguments(cfg: Config, changes: Changes | None = None) -> None:
    """Refuse env arguments that `config.yaml` cannot hold. A resumed run keeps those that it had."""
    for name in ("kwargs", "wrappers"):
        if changes is None or any(is_under(key, [f"env.{name}"]) for key in changes):
            refuse_unstorable(cfg.env[name], f"env.{name}")


def _check_same_settings(run: Run, cfg: Config, budget_key: str) -> None:
    """Refuse a folder that was only inferred, unless this call has the settings that made it."""
    if keys := sorted(differences(run, cfg).keys() - {budget_key, "exp_name"}):
        raise UsageError(
            f"{run.path} is another run of this script, with another {keys[0]}; give each run a name of its own, "
            "and have the script make the same runs in the same order each time"
        )


def _fixed_keys(setup: Setup) -> list[str]:
    """The keys that cannot change on resume because of the algorithm."""
    keys = [f"policy.{key}" for policy in setup.policies for key in policy.fixed_settings]
    if not all(policy.on_policy for policy in setup.policies):
        keys.append("env.info_keys")  # they are columns of the replay buffer
    return keys


def _locate_code(setup: Setup) -> dict[str, Any] | None:
    """Where the user's modules are, for a command that is typed in another folder."""
    cfg = setup.cfg
    code = next(map(locate_code, setup.policies), None) or {"class": None, "folders": {}}
    trackers = [next(iter(entry), "") if isinstance(entry, dict) else entry for entry in cfg.trackers]
    recipes = [cfg.recipe, *(type(policy).recipe for policy in setup.policies)]
    opponents = [*(cfg.games.opponents or ()), *(cfg.games.evaluate_against or ())]
    folders = code["folders"] | folders_of([*cfg.env.named_code, *trackers, *recipes, cfg.baseline, *opponents])
    return {**code, "folders": folders} if folders else None


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
