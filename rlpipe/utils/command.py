"""How this process was started. None of this needs torch, which a launcher does not import."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "RLPIPE_LAUNCHED_BY"
WORKER_VARIABLE = "RLPIPE_WORKER"


def index_on_machine() -> int:
    """This process's index among those that our launcher, or torchrun, has started on this machine."""
    return int(os.environ.get(WORKER_VARIABLE) or os.environ.get("LOCAL_RANK", "0"))


def launched_processes() -> int:
    """How many processes the job has according to torchrun's variables; 1 without them."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def launched_rank() -> int:
    """This process's torchrun rank, whether or not the processes form a DDP group."""
    return int(os.environ["RANK"]) if launched_processes() > 1 else 0


def command_line() -> list[str]:
    """What the user typed, which for a launched worker is its launcher's command."""
    return json.loads(os.environ.get(_VARIABLE, "null")) or [sys.executable, *sys.orig_argv[1:]]


@contextmanager
def command_line_for_children() -> Iterator[None]:
    os.environ[_VARIABLE] = json.dumps(command_line())
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
