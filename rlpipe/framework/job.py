"""Launch a function in several connected processes."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlpipe.framework.router.launcher import run_workers
from rlpipe.framework.router.plan import LaunchOptions
from rlpipe.framework.session.display import log_to_stderr
from rlpipe.utils.command import command_line_for_children, launched_processes
from rlpipe.utils.errors import UsageError
from rlpipe.utils.spelling import check_keywords


def launch(main: Callable[[], Any] | str, *, package: str | os.PathLike[str] = ".", **options: Any) -> list[Any]:
    """Call `main` in each of `parallel_workers` new processes, and wait for the job to end.

    `main` is a function, or its name as `MODULE.FUNCTION` under the folder `package`. The options are the flags of
    `rlpipe launch`. The result has what each `main` returned, where that is text, a path or a number.

    Under torchrun it starts nothing: each of torchrun's processes is one node.
    """
    check_keywords(launch, options, LaunchOptions.model_fields)
    settings = LaunchOptions.parse(options)
    if not Path(package).is_dir():
        raise UsageError(f"--package is {package}, which is not a folder; give the one that holds your module")
    if not (callable(main) or isinstance(main, str)):
        raise UsageError(f"main must be a function or its dotted name, not {main!r}")
    path = [str(Path(package).resolve()), *sys.path]
    if launched_processes() > 1:
        from rlpipe.framework.rendezvous import run_as_node  # it needs torch, which a launcher does not

        sys.path[:] = path
        return [run_as_node(main, settings)]
    with log_to_stderr(), command_line_for_children():
        return run_workers(main, settings, path)
