"""A run's output on stderr: log lines, the progress bar and the timing table."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from rlpipe.utils.terminal import StderrHandler, stderr_is_open, surviving_stderr

log = logging.getLogger(__name__)

_SECONDS_PER_LINE = 5.0
_SECONDS_PER_FRAME = 0.2


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Show rlpipe's log lines, unless the program has set up logging itself."""
    logger = logging.getLogger("rlpipe")
    if logger.hasHandlers():
        yield
        return
    handler, level = StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class Progress:
    """Shows env steps, speed and returns: as a progress bar on a terminal, else as a log line every few seconds."""

    def __init__(self, env_step: int, total: int | None) -> None:
        self._total = total
        self._mark = time.monotonic(), env_step  # the time and env step that speed is measured from
        self._shown = time.monotonic()
        self._speed = 0.0
        self._newest: tuple[int, Mapping[str, float]] = env_step, {}
        self._bar: Any = None

    def __enter__(self) -> Self:
        if stderr_is_open() and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
            shares_terminal = bool(sys.stdout and sys.stdout.isatty())
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=shares_terminal
            )
            self._row = self._bar.add_task("starting", total=self._total)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def update(self, env_step: int, metrics: Mapping[str, float]) -> None:
        self._newest = env_step, metrics
        if time.monotonic() - self._shown >= (_SECONDS_PER_FRAME if self._bar else _SECONDS_PER_LINE):
            self._show()

    def stop(self) -> None:
        if self._bar:
            self._show()
            with surviving_stderr():
                self._bar.stop()
            self._bar = None

    def _show(self) -> None:
        env_step, metrics = self._newest
        self._shown = now = time.monotonic()
        if (elapsed := now - self._mark[0]) >= 2 or not self._speed:
            self._speed, self._mark = (env_step - self._mark[1]) / max(elapsed, 1e-9), (now, env_step)
        parts = [f"step {env_step:,}" + (f"/{self._total:,}" if self._total else ""), f"{self._speed:,.0f} steps/s"]
        labels = {"episode_return": "return", "eval_return": "eval"}
        parts += [f"{label} {metrics[name]:.1f}" for name, label in labels.items() if name in metrics]
        if self._bar:
            with surviving_stderr():
                self._bar.update(self._row, completed=env_step, description="  ".join(parts), refresh=True)
        else:
            log.info("%s", "  ".join(parts))


def time_table(stage_seconds: Mapping[str, float], wall_seconds: float) -> str:
    rows = {**stage_seconds, "the rest": max(0.0, wall_seconds - sum(stage_seconds.values()))}
    width = max(map(len, rows))
    return "\n".join(
        f"  {name:<{width}} {seconds:8.2f} s {seconds / max(wall_seconds, 1e-9):5.0%}" for name, seconds in rows.items()
    )
