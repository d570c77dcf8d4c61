"""A run's output on stderr: log lines, the progress bar and the timing table."""

import logging
import math
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from rlpipe.framework.session.bars import Bar, open_bar
from rlpipe.utils.numbers import readable
from rlpipe.utils.terminal import StderrHandler

log = logging.getLogger(__name__)

_SECONDS_PER_LINE = 5.0
_SECONDS_PER_FRAME = 0.2
_MOST_OWN_METRICS = 6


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
    """Shows a count, its speed and metrics: as a bar on a terminal or in a notebook, else in periodic log lines."""

    def __init__(self, done: int, total: int | None, logged: Container[str] = (), unit: str = "step") -> None:
        self._total, self._logged, self._unit = total, logged, unit
        self._mark = time.monotonic(), done  # the time and count that speed is measured from
        self._shown = time.monotonic()
        self._speed = 0.0
        self._newest: tuple[int, Mapping[str, float]] = done, {}
        self._bar: Bar | None = None

    def __enter__(self) -> Self:
        self._bar = open_bar(self._total)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def update(self, done: int, metrics: Mapping[str, float]) -> None:
        self._newest = done, metrics
        if time.monotonic() - self._shown >= (_SECONDS_PER_FRAME if self._bar else _SECONDS_PER_LINE):
            self._show()

    def stop(self) -> None:
        if self._bar:
            self._show()
            self._bar.close()
            self._bar = None

    def _show(self) -> None:
        done, metrics = self._newest
        self._shown = now = time.monotonic()
        if (elapsed := now - self._mark[0]) >= 2 or not self._speed:
            self._speed, self._mark = (done - self._mark[1]) / max(elapsed, 1e-9), (now, done)
        parts = [
            f"{self._unit} {done:,}" + (f"/{self._total:,}" if self._total else ""),
            f"{self._speed:,.0f} {self._unit}s/s",
        ]
        if self._total and self._speed and done < self._total:
            parts.append(f"{_duration((self._total - done) / self._speed)} left")
        labels = {"episode_return": "return", "eval_return": "eval"}
        parts += [f"{label} {readable(metrics[name])}" for name, label in labels.items() if name in metrics]
        own = [name for name in metrics if name.startswith("episode_info/") or name in self._logged]
        parts += [f"{name.removeprefix('episode_info/')} {metrics[name]:.3g}" for name in own[:_MOST_OWN_METRICS]]
        if self._bar:
            self._bar.show(done, "  ".join(parts))
        else:
            log.info("%s", "  ".join(parts))


def _duration(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def time_table(stage_seconds: Mapping[str, float], wall_seconds: float) -> str:
    rows = {**stage_seconds, "the rest": max(0.0, wall_seconds - sum(stage_seconds.values()))}
    width = max(map(len, rows))
    return "\n".join(
        f"  {name:<{width}} {seconds:8.2f} s {seconds / max(wall_seconds, 1e-9):5.0%}" for name, seconds in rows.items()
    )
