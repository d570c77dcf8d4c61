"""Starting a job's processes on one machine, restarting those that crash, and leaving none behind."""

import json
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from rlpipe.framework.router.node import Place
from rlpipe.framework.router.plan import LaunchOptions, plan
from rlpipe.framework.router.secret import job_secret
from rlpipe.utils.command import WORKER_VARIABLE
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.files import when_unlocked
from rlpipe.utils.orphans import signal_child, start_child
from rlpipe.utils.out_of_memory import GENERAL_ADVICE
from rlpipe.utils.signals import Stopped, StopRequest, describe_exit

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.5
_HEALTHY_SECONDS = 600.0  # a worker that lasts this long has its earlier crashes forgiven
_LINGER_SECONDS = 10.0  # for the rest to exit by themselves once the job is over


def run_workers(main: Callable[[], Any] | str, options: LaunchOptions, path: list[str]) -> list[Any]:
    """Run `main` in each worker, with `path` as `sys.path`, and return what each returned."""
    job_secret()  # create or check it once here, rather than in every worker
    code = main if isinstance(main, str) else _pickled(main)
    stop = StopRequest()
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder, stop.listening("Stopping the workers"):
        places = plan(options, Path(folder))
        orders = {"main": code, "path": path}
        workers = [_Worker(place, Path(folder), orders, index) for index, place in enumerate(places)]
        try:
            _Job(workers, options, stop).supervise()
        finally:
            for worker in workers:
                worker.kill()
        return [worker.facts.get("result") for worker in workers]


def _pickled(main: Callable[[], Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(main))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(f"main cannot be sent to its workers: {error}; make that object inside main") from None


class _Worker:
    def __init__(self, place: Place, folder: Path, orders: dict[str, Any], index: int) -> None:
        self.place, self._orders, self._index = place, orders, index
        self._orders_path = folder / f"node-{place.node_id}.orders"
        self.process: subprocess.Popen[bytes] | None = None
        self.start_at: float | None = 0.0
        self.started = 0.0
        self.crashes = 0
        self._roles: list[str] = []

    def __str__(self) -> str:
        return " ".join(["Node", str(self.place.node_id), *self.roles])

    @property
    def facts(self) -> dict[str, Any]:
        """What its newest process has reported."""
        path = self._orders_path.with_suffix(".json")
        facts: dict[str, Any] = json.loads(when_unlocked(path.read_bytes)) if path.exists() else {}
        return facts

    @property
    def roles(self) -> list[str]:
        self._roles = list(self.facts.get("roles", self._roles))
        return self._roles

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def pending(self) -> bool:
        return self.process is not None or self.start_at is not None

    def start(self) -> None:
        self._orders_path.with_suffix(".json").unlink(missing_ok=True)
        self._orders_path.write_bytes(pickle.dumps({**self._orders, "place": self.place, "first": not self.started}))
        command = [sys.executable, "-m", "rlpipe.framework.router.worker", str(self._orders_path)]
        self.process = start_child(command, {**os.environ, WORKER_VARIABLE: str(self._index)})
        self.start_at, self.started = None, time.monotonic()

    def signal(self, number: int) -> None:
        self.start_at = None
        if self.process:
            signal_child(self.process, number)

    def kill(self) -> None:
        self.start_at = None
        if process := self.process:
            process.kill()
            process.communicate()
            self.process = None


class _Job:
    def __init__(self, workers: list[_Worker], options: LaunchOptions, stop: StopRequest) -> None:
        self._workers, self._options, self._stop = workers, options, stop

    def supervise(self) -> None:
        try:
            self._until_over()
        except (UsageError, RunError):
            self._stop_workers(signal.SIGTERM, self._options.peer_timeout)
            raise
        if self._stop.signal:
            self._stop_workers(self._stop.signal, None)
            raise Stopped(self._stop.signal)
        self._stop_workers(signal.SIGTERM, 2)

    def _until_over(self) -> None:
        """Supervise the workers until the job ends. One that is finishing, as with a snapshot, has no time limit."""
        over_at = math.inf
        while any(worker.pending for worker in self._workers) and not self._stop.signal:
            for worker in self._workers:
                if worker.start_at is not None and time.monotonic() >= worker.start_at:
                    worker.start()
                if worker.process and (status := worker.process.poll()) is not None:
                    worker.kill()
                    if status:
                        self._handle_failure(worker, status)
                    elif worker.facts.get("job_over"):
                        over_at = min(over_at, time.monotonic())
                if over_at < math.inf:
                    worker.start_at = None
            if time.monotonic() > over_at + _LINGER_SECONDS and not any(
                each.pending and (each.facts.get("job_over") or "learner" in each.roles) for each in self._workers
            ):
                return
            time.sleep(0.05)

    def _handle_failure(self, worker: _Worker, status: int) -> None:
        """Restart a worker that has failed, do without it, or raise to end the job."""
        facts = worker.facts
        if facts.get("job_over") and "learner" not in worker.roles:
            self._wait_for_learner()
        problem = f"{worker} failed: {facts['error']}" if "error" in facts else f"{worker} {describe_exit(status)}"
        if sys.platform != "win32" and status == -signal.SIGKILL:
            problem += f" (if the system ran out of memory, {GENERAL_ADVICE})"
        if status == 2 and "error" in facts:
            raise UsageError(problem)
        if not worker.roles or "learner" in worker.roles or facts.get("job_over"):
            raise RunError(problem)
        if status in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            log.info("%s was stopped; the job goes on without it", worker)
            return
        worker.crashes = 1 + (worker.crashes if time.monotonic() - worker.started < _HEALTHY_SECONDS else 0)
        if worker.crashes <= self._options.max_restarts:
            delay = min(60.0, _FIRST_BACKOFF_SECONDS * 2 ** (worker.crashes - 1))
            log.warning("%s. Restart %d of %d in %.1f s", problem, worker.crashes, self._options.max_restarts, delay)
            worker.start_at = time.monotonic() + delay
        elif "error" not in facts and any(other.pending and other.roles == worker.roles for other in self._workers):
            log.warning("%s. It has no restarts left; the job goes on without it", problem)
        else:
            raise RunError(f"{problem}. It has no restarts left")

    def _wait_for_learner(self) -> None:
        """Wait for the learner to exit, so that its error is reported rather than the errors that it caused."""
        for worker in self._workers:
            if worker.process and "learner" in worker.roles:
                with suppress(subprocess.TimeoutExpired):
                    if status := worker.process.wait(min(_LINGER_SECONDS, self._options.peer_timeout)):
                        self._handle_failure(worker, status)

    def _stop_workers(self, number: int, seconds: float | None) -> None:
        """Send a signal, and wait for the workers to exit. One that is frozen is not waited for."""
        for worker in self._workers:
            worker.signal(number)
        began = time.monotonic()
        while running := [each for each in self._workers if each.running]:
            # Only a learner has work that is worth an unlimited wait: its snapshot.
            unlimited = seconds is None and any("learner" in worker.roles for worker in running)
            if not unlimited and time.monotonic() - began > (seconds or _LINGER_SECONDS):
                log.warning("Killing the workers that have not exited: %s", ", ".join(map(str, running)))
                return
            time.sleep(0.05)
