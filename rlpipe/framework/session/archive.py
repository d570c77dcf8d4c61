"""The run folder, as the one process that writes it sees it."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpipe.config.dump import as_yaml, differences
from rlpipe.config.loading import load_config
from rlpipe.config.stored import AUTO, RESUME_VARIABLE
from rlpipe.framework.session.recorder import Recorder
from rlpipe.run.folder import Run, is_vacant
from rlpipe.run.origin import Origin
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

log = logging.getLogger(__name__)

_FIXED = ("policy.type", "policy.model.", "policy.learn.optimizer.", "env.env_id", "env.channel_axis")
_INCIDENTAL = ("exp_name",)


class Archive:
    """Makes a new run folder, or opens the one that `resume` or else the environment names."""

    def __init__(self, config: dict[str, Any], origin: Origin, resume: str | None) -> None:
        self._config, self._origin = config, origin
        resume = resume or os.environ.get(RESUME_VARIABLE)
        if resume == AUTO:
            resume = None if is_vacant(Path(config["exp_name"]).expanduser()) else config["exp_name"]
        self.resumes = bool(resume)
        if resume:
            self.run = Run.open(resume)
            self._changes = self._compare_configs()
        else:
            self.run = Run.create(config["exp_name"], as_yaml(config))
            self._prepare()
        self.recorder = Recorder(self.run, config["metrics"]["every_steps"])

    def rewind(self, recorder_state: dict[str, Any] | None) -> None:
        """Put the folder back as it was at the snapshot that has loaded, but with the present config."""
        for key, (old, new) in self._changes.items():
            log.info("%s changes from %s to %s", key, old, new)
        write_atomically(self.run.config_path, as_yaml(self._config).encode())
        self._prepare()
        self.run.summary_path.unlink(missing_ok=True)
        self.recorder.rewind(recorder_state)

    def start_over(self) -> None:
        """Restart a run that died before its first snapshot. Any other is refused, since its results would be lost."""
        run = self.run
        ended = run.summary_path.exists() and run.summary["status"] in ("solved", "finished")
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
            **more,
        }
        if status == "failed":
            summary["error"] = f"{type(error).__name__}: {error}"
        try:
            self.recorder.flush(ctx, more["wall_seconds"])
            self.run.write_summary(summary)
        except OSError as problem:
            if error is None:
                raise
            log.error("The summary could not be written either: %s", problem)
        if status == "stopped" and self._config["snapshot"]["enabled"]:
            # Not a log line: a logging set-up must not hide it, nor wrap it.
            with suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
                print(f"Stopped. To go on:\n  {self._origin.resume_command(self.run.path)}", file=sys.stderr)

    def _prepare(self) -> None:
        self._origin.write(self.run)
        if self._config["snapshot"]["enabled"]:
            self.run.snapshot_dir.mkdir(exist_ok=True)

    def _compare_configs(self) -> dict[str, tuple[Any, Any]]:
        if self.run.config_path.is_file() and not self.run.config_path.stat().st_size:  # killed as it was being made
            return {}
        changes = differences(load_config(self.run.config_path), self._config)
        for key, (old, new) in changes.items():
            if f"{key}.".startswith(_FIXED) and None not in (old, new):
                raise UsageError(f"{self.run.path} has {key} {old}, and cannot go on with {new}; start a new run")
        return {key: change for key, change in changes.items() if key not in _INCIDENTAL}
