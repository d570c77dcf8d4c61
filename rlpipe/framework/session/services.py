"""The bundled trackers. Each turns its library's telemetry off, unless the user has set that variable."""

import hashlib
import importlib
import math
import os
import re
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import filelock

from rlpipe.utils.files import user_folder
from rlpipe.utils.plain import flattened

_WANDB_FINISH_SECONDS = 25.0  # by default W&B waits for its server for ever, also in an exit hook
_MLFLOW_BATCH, _MLFLOW_KEY_LENGTH = 1000, 250  # its limits on the metrics in a call, and the characters in a name


class WeightsAndBiases:
    """The Weights & Biases tracker. It takes the arguments of `wandb.init`."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def start(self, run_id: str, path: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        defaults = [  # a setting, the variable that overrides our default, and that default
            ("run_name", "WANDB_NAME", _name(path)),
            ("root_dir", "WANDB_DIR", str(path)),
            ("run_id", "WANDB_RUN_ID", run_id),
            ("resume", "WANDB_RESUME", "allow"),
            ("finish_timeout", "WANDB_FINISH_TIMEOUT", _WANDB_FINISH_SECONDS),
            ("quiet", "WANDB_QUIET", True),
            # These three would send the command line, local paths and the URL of the git remote.
            ("console", "WANDB_CONSOLE", "off"),
            ("x_disable_meta", "WANDB_X_DISABLE_META", True),
            ("disable_git", "WANDB_DISABLE_GIT", True),
        ]
        settings = {key: os.environ.get(variable) or value for key, variable, value in defaults}
        given = self._options.get("settings") or {}
        if not isinstance(given, dict):  # a `wandb.Settings`
            given = {key: getattr(given, key) for key in given.model_fields_set}
        arguments = {"config": config, **self._options, "settings": settings | given, "reinit": "create_new"}
        self._run = importlib.import_module("wandb").init(**arguments)
        self._run.define_metric("*", step_metric="env_step")  # its own step would drop the rows after a resume

    def log(self, env_step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "env_step": env_step})

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["status"] == "failed"))


class MLflow:
    """The MLflow tracker. It sends rows in batches, and keeps a batch that fails for the next attempt."""

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None, name: str | None = None) -> None:
        self._uri, self._experiment, self._name = tracking_uri, experiment, name
        self._keys = _MLflowKeys()
        self._unsent: list[Any] = []

    def start(self, run_id: str, path: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = mlflow = importlib.import_module("mlflow")
        uri = self._uri or mlflow.get_tracking_uri()
        with _creation_lock(uri):
            self._client = client = mlflow.MlflowClient(uri)
            if given := os.environ.get("MLFLOW_RUN_ID"):
                run = client.get_run(given)
            else:
                run = self._find_or_create_run(run_id, self._name or _name(path))
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        keys = _MLflowKeys()
        settings = {keys[name]: str(value)[:500] for name, value in flattened(config).items()}
        new = [mlflow.entities.Param(key, value) for key, value in settings.items() if key not in run.data.params]
        client.log_batch(self._id, params=new)  # a parameter cannot be changed

    def log(self, env_step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        for name, value in metrics.items():
            if math.isfinite(value):
                self._unsent.append(self._mlflow.entities.Metric(self._keys[name], value, now, env_step))

    def flush(self) -> None:
        while self._unsent:
            self._client.log_batch(self._id, metrics=self._unsent[:_MLFLOW_BATCH], synchronous=True)
            del self._unsent[:_MLFLOW_BATCH]

    def finish(self, summary: dict[str, Any]) -> None:
        self._client.set_terminated(
            self._id, {"failed": "FAILED", "stopped": "KILLED"}.get(summary["status"], "FINISHED")
        )

    def _find_or_create_run(self, run_id: str, name: str) -> Any:
        experiment = self._experiment_id()
        if earlier := self._client.search_runs([experiment], f"tags.rlpipe_id = '{run_id}'"):
            return earlier[0]
        return self._client.create_run(experiment, tags={"rlpipe_id": run_id}, run_name=name)

    def _experiment_id(self) -> str:
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = name or "rlpipe"
        with suppress(self._mlflow.exceptions.MlflowException):  # it exists; any other fault shows in the next call
            self._client.create_experiment(name)
        return str(self._client.get_experiment_by_name(name).experiment_id)


class _MLflowKeys(dict[str, str]):
    """Maps each name to a distinct one that MLflow accepts: a normalised relative path of a few kinds of character."""

    def __missing__(self, name: str) -> str:
        parts = re.sub(r"[^\w./ -]", "_", name).split("/")
        key = re.sub(r"^\.\.", "__", "/".join(part if part.strip(".") else "_" for part in parts))
        if len(key) > _MLFLOW_KEY_LENGTH or key in self.values():
            suffix = "_" + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
            key = key[: _MLFLOW_KEY_LENGTH - len(suffix)] + suffix
        self[name] = key
        return key


def _creation_lock(uri: str) -> AbstractContextManager[object]:
    """Lock an MLflow store that has no server. Its first client creates it, and two at once break each other."""
    if uri.startswith(("http", "databricks")):
        return nullcontext()
    if uri.startswith("sqlite:///"):
        return filelock.FileLock(unquote(uri.removeprefix("sqlite:///").partition("?")[0]) + ".lock")
    return filelock.FileLock(user_folder() / "mlflow.lock")


def _name(path: Path) -> str:
    """The run's display name. It includes the parent folder, which in a sweep names the grid point."""
    return f"{path.parent.name}/{path.name}"
