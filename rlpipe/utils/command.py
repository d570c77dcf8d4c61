"""The command that the user typed, which for a launched worker is its launcher's."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "RLPIPE_LAUNCHED_BY"


def command_line() -> list[str]:
    return json.loads(os.environ.get(_VARIABLE, "null")) or [sys.executable, *sys.orig_argv[1:]]


@contextmanager
def command_line_for_children() -> Iterator[None]:
    os.environ[_VARIABLE] = json.dumps(command_line())
    try:
        yield
    finally:
        del os.environ[_VARIABLE]
