"""The process of one run of a sweep. It stops when the sweep's process is gone."""

import pickle
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.orphans import ORPHAN_SECONDS, follow_parent


def main(orders: Path) -> int:
    follow_parent()
    sys.path[:], pickled = pickle.loads(orders.read_bytes())  # from the sweep, in a folder that only we can read
    from rlpipe.tools.train import train

    try:
        config, folder = pickle.loads(pickled)
        _await_predecessor(folder)
        train(config, out=folder, resume=True)
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, UsageError | RunError) else f"{type(error).__name__}: "
        orders.with_suffix(".error").write_text(f"{kind}{error}", encoding="utf-8", errors="replace")
        return 1
    return 0


def _await_predecessor(folder: Path) -> None:
    """Wait for the folder's lock, since the run of a sweep that was just killed may still be saving its snapshot."""
    from rlpipe.run.folder import Run

    deadline = time.monotonic() + 2 * ORPHAN_SECONDS
    while (folder / ".lock").exists() and time.monotonic() < deadline:
        with suppress(UsageError), Run(folder).lock():
            return
        time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
