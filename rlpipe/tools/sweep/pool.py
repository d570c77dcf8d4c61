"""Running a sweep's runs in processes of their own, a few at a time, under one progress display."""

import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from rlpipe.config.schema import budget_of
from rlpipe.framework.session.bars import open_bar
from rlpipe.tools.sweep.plan import Job
from rlpipe.utils.clock import clock_of
from rlpipe.utils.command import WORKER_VARIABLE
from rlpipe.utils.errors import UsageError
from rlpipe.utils.machine import usable_cores
from rlpipe.utils.orphans import kill_child, signal_child, start_child
from rlpipe.utils.pacing import Every
from rlpipe.utils.signals import Stopped, StopRequest, describe_exit

log = logging.getLogger(__name__)

_POLL_SECONDS, _SECONDS_PER_FRAME, _SECONDS_PER_LINE = 0.05, 1, 60
_GRACE_SECONDS = 10
_FROZEN_SECONDS, _SECONDS_PER_NOTICE = 25.0, 5


@dataclass
class _Running:
    job: Job
    process: "subprocess.Popen[bytes]"
    slot: int
    error_path: Path


class Pool:
    """Up to `size` runs at a time, each with an equal share of the cores. `total` is for the display."""

    def __init__(self, size: int, total: int, scratch: Path, stop: StopRequest) -> None:
        self._size, self.total, self._scratch, self._stop = size, total, scratch, stop
        self._running: dict[str, _Running] = {}
        self.done = 0
        self.failures: dict[str, str] = {}
        """The cause of each failed run, by its name."""
        self._bar = open_bar(100)
        self._due = Every(_SECONDS_PER_FRAME if self._bar else _SECONDS_PER_LINE, int(time.monotonic()))

    @classmethod
    @contextmanager
    def open(cls, size: int, total: int) -> Iterator["Pool"]:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlpipe-")))
            stop = StopRequest()
            stack.enter_context(stop.listening("Stopping the runs; the same command will continue them"))
            pool = cls(size, total, scratch, stop)
            stack.callback(pool._close)
            yield pool

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._size

    def run_all(self, jobs: list[Job]) -> None:
        """Start or resume each run that has not finished, and wait for all of them."""
        pending = [job for job in reversed(jobs) if not job.is_finished]
        self.done += len(jobs) - len(pending)
        if len(pending) < len(jobs):
            log.info("%d of %d runs have already finished", len(jobs) - len(pending), len(jobs))
        while pending or self._running:
            while pending and self.has_room:
                self.start(pending.pop())
            for job in self.wait():
                if job.name not in self.failures:
                    log.info("%s has finished (%d of %d)", job.name, self.done, self.total)

    def start(self, job: Job) -> None:
        slot = min(set(range(self._size)) - {each.slot for each in self._running.values()})
        orders, error_path = self._scratch / f"{slot}.orders", self._scratch / f"{slot}.error"
        try:
            orders.write_bytes(pickle.dumps((sys.path, cloudpickle.dumps((job.config, job.folder)))))
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"The config cannot be sent to a run's process: {error}") from None
        error_path.unlink(missing_ok=True)
        # A run takes its cores, and its GPU, as one of that many ranks on a machine would.
        share = {"OMP_NUM_THREADS": max(1, usable_cores() // self._size), "LOCAL_WORLD_SIZE": self._size}
        env = os.environ | {name: str(value) for name, value in {**share, WORKER_VARIABLE: slot}.items()}
        for name in ("WANDB_RUN_ID", "MLFLOW_RUN_ID"):  # each would put all the runs into one tracked run
            env.pop(name, None)
        job.folder.parent.mkdir(parents=True, exist_ok=True)
        with job.log_path.open("ab") as output:
            command = [sys.executable, "-m", "rlpipe.tools.sweep.worker", str(orders)]
            process = start_child(command, env, output)
        self._running[job.name] = _Running(job, process, slot, error_path)

    def wait(self) -> list[Job]:
        """Wait a moment, and return the runs that have ended."""
        time.sleep(_POLL_SECONDS)
        if self._stop.signal:
            self._stop_all()
            raise Stopped(self._stop.signal)
        ended = [each for each in self._running.values() if each.process.poll() is not None]
        for each in ended:
            self.drop(each.job)
            if status := each.process.returncode:
                path = each.error_path
                cause = path.read_text(encoding="utf-8") if path.exists() else f"It {describe_exit(status)}"
                self.failures[each.job.name] = cause
                log.warning("%s has failed: %s", each.job.name, cause)
        if self._due(int(time.monotonic())):
            self._show()
        return [each.job for each in ended]

    def drop(self, job: Job) -> None:
        """Count a run as done, and stop it if it is not."""
        self.done += 1
        if running := self._running.pop(job.name, None):
            signal_child(running.process)  # so that it has a summary, and its trackers finish
            with suppress(subprocess.TimeoutExpired):
                running.process.wait(_GRACE_SECONDS)
            kill_child(running.process)

    def _stop_all(self) -> None:
        """Have each run take a snapshot and end, and kill one that does neither. A second signal interrupts this."""
        for each in self._running.values():
            signal_child(each.process)
        progress = {name: (_snapshot_bytes(each.job), time.monotonic()) for name, each in self._running.items()}
        next_notice = 0.0
        while waiting := {name: each for name, each in self._running.items() if each.process.poll() is None}:
            now = time.monotonic()
            if now >= next_notice:
                log.info("Waiting for %s to take a snapshot and end", ", ".join(waiting))
                next_notice = now + _SECONDS_PER_NOTICE
            for name, each in waiting.items():
                size, since = progress[name]
                if (written := _snapshot_bytes(each.job)) != size:
                    progress[name] = written, now
                elif now - since > _FROZEN_SECONDS:
                    log.warning("%s does not respond, so it is killed; it will go on from its last snapshot", name)
                    kill_child(self._running.pop(name).process)
            time.sleep(_POLL_SECONDS)

    def _show(self) -> None:
        shares = [_progress(each.job) for each in self._running.values()]
        text = f"{self.done} of {self.total} runs"
        if self.failures:
            text += f", {len(self.failures)} failed"
        if shares:
            text += "; running: " + " ".join(f"{share:.0%}" for share in shares)
        if self._bar:
            self._bar.show(int(100 * (self.done + sum(shares)) / max(1, self.total)), text)
        else:
            log.info("%s", text)

    def _close(self) -> None:
        while self._running:
            _, running = self._running.popitem()
            kill_child(running.process)
        if self._bar:
            self._show()
            self._bar.close()


def _snapshot_bytes(job: Job) -> int:
    """The size of a run's snapshots, which changes while it writes one."""
    total = 0
    for folder, _, names in os.walk(job.run.snapshot_dir):
        for name in names:
            with suppress(OSError):  # it has just been renamed or deleted
                total += Path(folder, name).stat().st_size
    return total


def _progress(job: Job) -> float:
    """The fraction of its budget that a run has used, by the last whole row of its metrics."""
    with suppress(OSError, ValueError, LookupError, TypeError), job.run.metrics_path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
        row = json.loads(file.read().split(b"\n")[-2])
        return min(1.0, float(row[clock_of([row]).counter]) / float(budget_of(job.config) or 1))
    return 0.0
