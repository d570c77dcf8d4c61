"""Back up weights and metrics that a run is about to overwrite."""

import itertools
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)


def set_aside(files: Iterable[Path], root: Path, why: str) -> None:
    """Copy `files`, which are under `root`, to the same places under a new `root/superseded/N`."""
    if files := [each for each in files if each.is_file() and each.stat().st_size]:
        folder = next(path for n in itertools.count(1) if not (path := root / "superseded" / str(n)).exists())
        for each in files:
            (copy := folder / each.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(each, copy)
        log.info("%s; %s has a copy of %s", why, folder, ", ".join(each.name for each in files))
