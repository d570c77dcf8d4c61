"""Where a run keeps its files."""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import safetensors

from rlpipe.run.card import run_card
from rlpipe.run.verdict import Verdict
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A training run's folder, with its config, metrics, summary and checkpoints."""

    path: Path
    """The path of the run folder."""

    @classmethod
    def create(cls, name: str | os.PathLike[str], config_yaml: str, private: bool = False) -> "Run":
        """Claim the folder `name`, or `name_2`, `name_3`, ... if it holds anything. A `private` config gets 0600."""
        base = Path(name).expanduser().resolve()
        for number in itertools.count(1):
            run = cls(base if number == 1 else base.with_name(f"{base.name}_{number}"))
            if not is_vacant(run.path):
                continue
            try:
                run.path.mkdir(parents=True, exist_ok=True)
                run.config_path.touch(0o600 if private else 0o666, exist_ok=False)  # of two runs that race, one wins
                run.config_path.write_text(config_yaml, encoding="utf-8")
            except FileExistsError as error:
                if not run.config_path.exists():
                    raise UsageError(f"Cannot create the run folder {run.path}: {error.filename} is a file") from None
            except OSError as error:
                raise UsageError(f"Cannot create the run folder {run.path}: {error.strerror}; choose another") from None
            else:
                break
        return run

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        """Open an existing run folder, or raise `UsageError` if `path` is not one."""
        run = cls(Path(path).expanduser().resolve())
        if not run.config_path.is_file() and not run.checkpoint_dir.is_dir():
            raise UsageError(f"{path} is not a run folder; give the folder that holds config.yaml and ckpt/")
        return run

    @property
    def config_path(self) -> Path:
        """The path of `config.yaml`, the run's full config."""
        return self.path / "config.yaml"

    @property
    def has_config(self) -> bool:
        """Whether `config.yaml` has been written. A run that was killed as it began leaves none, or an empty one."""
        return self.config_path.is_file() and self.config_path.stat().st_size > 0

    @property
    def origin_path(self) -> Path:
        return self.path / "origin.json"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoint_dir(self) -> Path:
        return self.path / "ckpt"

    @property
    def snapshot_dir(self) -> Path:
        return self.path / "snapshot"

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def summary(self) -> dict[str, Any]:
        """How the run ended: the content of `summary.json`."""
        summary: dict[str, Any] = json.loads(self.summary_path.read_text(encoding="utf-8"))
        return summary

    @property
    def verdict(self) -> Verdict | None:
        """The scores and findings with which `rlpipe.train` ended the run. None if it is tiny, or has not ended."""
        return Verdict.from_summary(self.summary) if self.summary_path.exists() else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, without damaged lines or a last one that is still being written."""
        rows = []
        lines = self.metrics_path.read_bytes().split(b"\n")[:-1] if self.metrics_path.exists() else []
        for number, line in enumerate(lines, 1):
            if row := _parse_row(line):
                rows.append(row)
            else:
                log.warning("Skipping line %d of %s, which is damaged", number, self.metrics_path)
        return rows

    def _repr_html_(self) -> str:
        """Return the summary and learning curves that a notebook displays for this run."""
        return run_card(str(self.path), self.summary if self.summary_path.exists() else {}, self.metrics)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Lock the folder against other writers. The system frees the lock when its holder dies."""
        path = self.path / ".lock"
        try:
            held: AbstractContextManager[object] = filelock.FileLock(path).acquire(timeout=0)
        except filelock.Timeout:  # without flock, the file itself is the lock, and may outlive a holder elsewhere
            raise UsageError(
                f"Another process is writing {self.path}; wait for it, or stop it first. If none is, delete {path}"
            ) from None
        except OSError as error:  # some network file systems have no locks at all
            log.warning("Cannot lock %s (%s), so let no other process write this run", path, error.strerror)
            held = nullcontext()
        with held:
            yield

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_atomically(self.summary_path, json.dumps(summary, indent=2).encode(), b"\n")

    def weights_path(self, checkpoint: str | None = None) -> Path:
        """The file of the named checkpoint. By default that is `best`, or `last` if `best` is absent or untrained."""
        saved = sorted(path.stem for path in self.checkpoint_dir.glob("*.safetensors"))
        wanted = [checkpoint] if checkpoint else ["best", "last"]
        if not checkpoint and _is_untrained(self.checkpoint_dir / "best.safetensors"):
            wanted.reverse()
        for name in wanted:
            if name in saved:
                return self.checkpoint_dir / f"{name}.safetensors"
        if saved:
            raise UsageError(f"{self.path} has no checkpoint {checkpoint or 'last'!r}; it has {', '.join(saved)}")
        raise UsageError(f"{self.path} holds no weights: it ended before saving any, or its pipeline has no CkptSaver")


def _is_untrained(path: Path) -> bool:
    """Whether a weights file is from before any update, in a run that did not start from other weights."""
    try:
        with safetensors.safe_open(path, "np") as file:  # type: ignore[no-untyped-call, unused-ignore]
            header = json.loads(file.metadata()["rlpipe"])
        return header["train_iter"] == 0 and not header["policy"].get("init_from")
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
        return False  # whoever loads it says what is wrong


def _parse_row(line: bytes) -> dict[str, Any] | None:
    """Parse a line of `metrics.jsonl`. Return None unless it has both counters, and only finite numbers and nulls."""
    try:
        row = json.loads(line)
        counts = all(0 <= row[name] < 2**63 for name in ("env_step", "train_iter"))
        return row if counts and all(value is None or math.isfinite(value) for value in row.values()) else None
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent or an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))
