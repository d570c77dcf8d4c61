"""Sending a run's metrics to experiment trackers, each from a thread of its own so that none can hold training up."""

import importlib.util
import itertools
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
from rlpipe.utils.distributed import heartbeat
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically
from rlpipe.utils.imports import import_name
from rlpipe.utils.lazy import missing_extra
from rlpipe.utils.secrets import redacted
from rlpipe.utils.signals import seconds_since_stop_request
from rlpipe.utils.variables import with_variables

log = logging.getLogger(__name__)

_BUNDLED = {"wandb": WeightsAndBiases, "mlflow": MLflow}
_PATIENCE_SECONDS = 30.0  # at the end of a run, for a tracker that makes no progress, or after a signal
_NOTICE_SECONDS = 10.0
_ROWS_PER_FLUSH = 100


class Tracker(Protocol):
    """The interface of an experiment tracker, such as W&B or MLflow. Name its class in the config's `trackers`.

    One that sends rows in batches may also have `flush()`. That is called when no row is waiting, after 100 rows,
    and before `finish`.
    """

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
        began = time.monotonic()
        for feed in self._feeds:
            feed.wait(began)


class _Feed:
    """One tracker's thread, and its queue of calls."""

    def __init__(self, name: str, make: Callable[[], Tracker], start: tuple[Any, ...]) -> None:
        self._name, self._failures, self._succeeded_at = name, 0, 0.0
        self.calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=[make, start], name="rlpipe-track", daemon=True)
        self._thread.start()

    def wait(self, began: float) -> None:
        """Wait for the tracker to finish, for as long as its calls succeed."""
        next_notice = began + 2
        while self._thread.is_alive():
            now, rows = time.monotonic(), max(0, self.calls.qsize() - 1)
            if max(now - max(began, self._succeeded_at), seconds_since_stop_request()) > _PATIENCE_SECONDS:
                log.warning(
                    "The tracker %s has stalled with %d rows waiting; metrics.jsonl has every row", self._name, rows
                )
                return
            if now > next_notice:
                log.info("Waiting for the tracker %s, with %d rows to go", self._name, rows)
                next_notice = now + _NOTICE_SECONDS
            heartbeat.beats += 1  # the other DDP ranks wait for this one
            self._thread.join(0.1)
        if self._failures > 1:
            log.warning("The tracker %s failed %d times; metrics.jsonl has every row", self._name, self._failures)

    def _serve(self, make: Callable[[], Tracker], start: tuple[Any, ...]) -> None:
        try:
            (tracker := make()).start(*start)
        except (Exception, SystemExit) as error:
            log.warning("The tracker %s could not start, and the run goes on without it: %r", self._name, error)
            return
        self._succeeded_at = time.monotonic()
        buffers = hasattr(tracker, "flush")
        for count in itertools.count(1):
            method, *arguments = self.calls.get()
            if method == "finish":
                break
            self._call(tracker, "log", *arguments)
            if buffers and (self.calls.empty() or count % _ROWS_PER_FLUSH == 0):
                self._call(tracker, "flush")
        if buffers:
            self._call(tracker, "flush")
        self._call(tracker, "finish", *arguments)

    def _call(self, tracker: Tracker, method: str, *arguments: Any) -> None:
        try:
            getattr(tracker, method)(*arguments)
        except (Exception, SystemExit) as error:
            self._failures += 1
            if self._failures == 1:
                log.warning("The tracker %s failed in %s, and the run goes on: %r", self._name, method, error)
            return
        if method != "log" or not hasattr(tracker, "flush"):  # a row that is only buffered is no progress
            self._succeeded_at = time.monotonic()


def _run_id(folder: Path) -> str:
    path = folder / "tracking.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(path.read_bytes())["id"])
    write_atomically(path, json.dumps({"id": (run_id := secrets.token_hex(8))}).encode(), b"\n")
    return run_id
