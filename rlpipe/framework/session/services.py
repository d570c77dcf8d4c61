"""The bundled trackers. Each turns its library's telemetry off, unless the user has set that variable."""

import importlib
import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpipe.utils.plain import flattened

_WANDB_SETTINGS = {"console": "off", "quiet": True, "x_disable_meta": True, "disable_git": True}
"""W&B's metadata would hold the command line, local paths and the URL of the git remote."""


class WeightsAndBiases:
    """The Weights & Biases tracker. It takes the arguments of `wandb.init`."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def start(self, run_id: str, path: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        defaults = {"name": _name(path), "dir": path, "config": config}
        settings = self._options.get("settings") or {}
        if isinstance(settings, dict):
            settings = _WANDB_SETTINGS | settings
        fixed = {"settings": settings, "id": run_id, "resume": "allow", "reinit": "create_new"}
        self._run = importlib.import_module("wandb").init(**defaults | self._options | fixed)
        self._run.define_metric("*", step_metric="env_step")  # its own step would drop the rows after a resume

    def log(self, env_step: int, metrics: dict[str, float]) -> None:
        self._run.log({**metrics, "env_step": env_step})

    def finish(self, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["status"] == "failed"))


class MLflow:
    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None, name: str | None = None) -> None:
        self._uri, self._name = tracking_uri, name
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "rlpipe")

    def start(self, run_id: str, path: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = mlflow = importlib.import_module("mlflow")
        self._client = client = mlflow.MlflowClient(self._uri)
        with suppress(mlflow.exceptions.MlflowException):  # it exists; any other fault shows in the next call
            client.create_experiment(self._experiment)
        experiment = client.get_experiment_by_name(self._experiment).experiment_id
        if earlier := client.search_runs([experiment], f"tags.rlpipe_id = '{run_id}'"):
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
            return
        self._id = client.create_run(
            experiment, tags={"rlpipe_id": run_id}, run_name=self._name or _name(path)
        ).info.run_id
        settings = [mlflow.entities.Param(_key(key), str(value)[:500]) for key, value in flattened(config).items()]
        client.log_batch(self._id, params=settings)

    def log(self, env_step: int, metrics: dict[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        rows = [metric(_key(name), value, now, env_step) for name, value in metrics.items() if math.isfinite(value)]
        self._client.log_batch(self._id, metrics=rows)

    def finish(self, summary: dict[str, Any]) -> None:
        self._client.set_terminated(
            self._id, {"failed": "FAILED", "stopped": "KILLED"}.get(summary["status"], "FINISHED")
        )


def _name(path: Path) -> str:
    """The run's display name. It includes the parent folder, which in a sweep names the grid point."""
    return f"{path.parent.name}/{path.name}"


def _key(name: str) -> str:
    """Replace the characters that MLflow rejects in a name."""
    return re.sub(r"[^\w./ -]", "_", name)
