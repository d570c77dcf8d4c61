"""Back up weights and metrics that a run is about to overwrite."""

import itertools
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)


def set_aside(files: Iterable[Path], root: Path, why: str) -> None:
    """Copy `files`, which are under `root`, to the same places under a new `root/superseded/N`."""
    files = [each for each in files if each.is_file() and each.stat().st_size]
    if not files:
        return
    numbered = (root / "superseded" / str(number) for number in itertools.count(1))
    folder = next(path for path in numbered if not path.exists())
    for each in files:
        copy = folder / each.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(each, copy)
    log.info("%s; %s has a copy of %s", why, folder, ", ".join(each.name for each in files))
