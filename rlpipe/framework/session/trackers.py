"""Sending a run's metrics to experiment trackers, each from a thread of its own so that none can hold training up."""

import importlib.util
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

from rlpipe.framework.session.services import MLflow, WeightsAndBiases
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.imports import import_name
from rlpipe.utils.lazy import missing_extra
from rlpipe.utils.secrets import redacted
from rlpipe.utils.variables import with_variables

log = logging.getLogger(__name__)

_BUNDLED = {"wandb": WeightsAndBiases, "mlflow": MLflow}
_PATIENCE_SECONDS = 30.0


class Tracker(Protocol):
    """The interface of an experiment tracker, such as W&B or MLflow. Name its class in the config's `trackers`."""

    def start(self, run_id: str, path: Path, config: dict[str, Any]) -> None:
        """Called when a run starts or resumes. `run_id` stays the same across resumes, and `config` is redacted."""

    def log(self, env_step: int, metrics: dict[str, float]) -> None:
        """Log a row of metrics. Offline, `env_step` counts updates. A resume repeats the rows after its snapshot."""

    def finish(self, summary: dict[str, Any]) -> None:
        """Called with the content of `summary.json`, unless the process is killed."""


def tracker_classes(entries: Sequence[str | Mapping[str, Any]]) -> list[tuple[str, Callable[[], Tracker]]]:
    """Validate the config's `trackers`, and return each one's name and factory."""
    found: list[tuple[str, Callable[[], Tracker]]] = []
    for entry in entries:
        given = {entry: None} if isinstance(entry, str) else entry
        if len(given) != 1 or not isinstance(next(iter(given.values())), Mapping | None):
            raise UsageError(f"trackers has {entry!r}; write a name, or {{wandb: {{project: robots}}}}")
        [(name, arguments)] = given.items()
        if name in _BUNDLED and importlib.util.find_spec(name) is None:
            raise missing_extra(name, name)
        if name not in _BUNDLED and ":" not in name:
            raise UsageError(f"trackers has {name!r}; choose from {', '.join(_BUNDLED)}, or name yours as module:Class")
        kind = _BUNDLED.get(name) or import_name(name, "trackers")
        if missing := [method for method in ("start", "log", "finish") if not hasattr(kind, method)]:
            raise UsageError(f"The tracker {name} lacks {', '.join(missing)}; see rlpipe.framework.Tracker")
        found.append((name, partial(kind, **with_variables(arguments or {}))))
    return found


class Trackers:
    """The trackers of one call of `task.run`, each on its own thread."""

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        classes = tracker_classes(config.get("trackers", ()))
        run_id = _run_id(path) if classes else ""
        self._feeds = [_Feed(name, make, (run_id, path, redacted(config))) for name, make in classes]

    def log(self, env_step: int, metrics: Mapping[str, float]) -> None:
        for feed in self._feeds:
            feed.calls.put(("log", env_step, dict(metrics)))

    def finish(self, summary: Mapping[str, Any]) -> None:
        for feed in self._feeds:
            feed.calls.put(("finish", redacted(summary)))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for feed in self._feeds:
            feed.wait(deadline)


class _Feed:
    def __init__(self, name: str, make: Callable[[], Tracker], start: tuple[Any, ...]) -> None:
        self._name, self._failures = name, 0
        self.calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=[make, start], name="rlpipe-track", daemon=True)
        self._thread.start()

    def wait(self, deadline: float) -> None:
        self._thread.join(min(2.0, max(0.0, deadline - time.monotonic())))
        if self._thread.is_alive():
            log.info("Waiting for the tracker %s", self._name)
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            rows = max(0, self.calls.qsize() - 1)
            log.warning("The tracker %s has stalled with %d rows unsent; metrics.jsonl has them all", self._name, rows)
        elif self._failures > 1:
            log.warning("The tracker %s failed %d times; metrics.jsonl has every row", self._name, self._failures)

    def _serve(self, make: Callable[[], Tracker], start: tuple[Any, ...]) -> None:
        try:
            (tracker := make()).start(*start)
        except (Exception, SystemExit) as error:
            log.warning("The tracker %s could not start, and the run goes on without it: %r", self._name, error)
            return
        method = ""
        while method != "finish":
            method, *arguments = self.calls.get()
            try:
                getattr(tracker, method)(*arguments)
            except (Exception, SystemExit) as error:
                self._failures += 1
                if self._failures == 1:
                    log.warning("The tracker %s failed in %s, and the run goes on: %r", self._name, method, error)


def _run_id(folder: Path) -> str:
    path = folder / "tracking.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(path.read_bytes())["id"])
    write_atomically(path, json.dumps({"id": (run_id := secrets.token_hex(8))}).encode(), b"\n")
    return run_id
