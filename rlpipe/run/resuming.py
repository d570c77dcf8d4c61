"""Which of a script's runs RLPIPE_RESUME resumes.

A script may make several runs, and is run again from its start. So each run records those that came before it.
Calls that come before the named run's open their own folders again, and later ones start new runs.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rlpipe.run.folder import Run, is_vacant
from rlpipe.run.origin import RESUME_VARIABLE, Origin
from rlpipe.run.tensorfile import DamagedFile

AUTO = "auto"
"""A value of RLPIPE_RESUME: resume the folder that `exp_name` names, if it holds a run."""

_opened: defaultdict[Path, list[tuple[str, str]]] = defaultdict(list)  # each run's name and folder, by current folder
_passed: Counter[str] = Counter()  # the calls so far that came before the run which the variable names


@dataclass(frozen=True)
class Resumption:
    """What one call, of `train` or of a task's first `run`, is to do."""

    folder: str | None = None
    """The run to resume, `auto` for that of the call's `exp_name` if there is one, or None for a new run."""
    is_named: bool = True
    """Whether the user named that run. If it was only inferred, its settings must be unchanged."""
    earlier_runs: list[tuple[str, str]] = field(default_factory=list)
    """The name and the folder of each run that this process opened before."""

    def resolve(self, name: str) -> str | None:
        """Return the folder to resume, for a call whose `exp_name` is `name`."""
        if self.folder == AUTO:
            return None if is_vacant(Path(name).expanduser()) else name
        return self.folder


def find_resumption(name: str) -> Resumption:
    """Return what the variable means for the next call, whose `exp_name` is `name`."""
    value, opened = os.environ.get(RESUME_VARIABLE), list(_opened[Path.cwd()])
    if not value:
        return Resumption(earlier_runs=opened)
    if value == AUTO:
        return Resumption(AUTO, all(name != each for each, _ in opened), opened)
    with suppress(DamagedFile):
        origin = Origin.read(Run(Path(value).expanduser()))
        for earlier_name, folder in origin.earlier_runs[_passed[value] :][:1]:
            if name == earlier_name:
                return Resumption(None if is_vacant(Path(folder)) else folder, False, opened)
            is_made_here = any(Path(each).resolve() == Path(value).expanduser().resolve() for _, each in opened)
            if name != origin.config.get("exp_name") and not is_made_here:  # an earlier call, with a name that varies
                return Resumption(None, False, opened)
    return Resumption(value, True, opened)


def claim_resumption(name: str, resumes_itself: bool = False) -> Resumption:
    """Do as `find_resumption`, and count the call. The one that the variable names removes it from the environment.

    A call that `resumes_itself` knows its folder, which is `name`.
    """
    found, value = find_resumption(name), os.environ.get(RESUME_VARIABLE, "")
    if resumes_itself:
        is_the_named_call = Path(name).expanduser().resolve() == Path(value).expanduser().resolve()
        found = Resumption(AUTO, True, found.earlier_runs)
    else:
        is_the_named_call = found.is_named
        _passed[value] += 1
    if value not in ("", AUTO) and is_the_named_call:
        del os.environ[RESUME_VARIABLE]
        del _passed[value]
    return found


def note_run(name: str, folder: Path) -> None:
    """Record a run that this process has opened."""
    opened = _opened[Path.cwd()]
    if all(str(folder) != each for _, each in opened):
        opened.append((name, str(folder)))


@contextmanager
def without_variable() -> Iterator[None]:
    """Hide the variable from a call that has been given its `Resumption`, and from the processes that it starts."""
    value = os.environ.pop(RESUME_VARIABLE, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[RESUME_VARIABLE] = value
