"""Say where in an env's own code an exception was raised."""

import sysconfig
import traceback
from pathlib import Path

import gymnasium

_CALLERS = Path(__file__).parents[1], Path(gymnasium.__file__).parent
_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def raised_at(error: BaseException) -> str:
    """Return ` at FILE:LINE`, or nothing if only rlpipe and Gymnasium took part.

    It is the innermost line of the user's own files, or without any, of an installed package.
    """
    frames = [frame for each in _chain(error) for frame in traceback.extract_tb(each.__traceback__)]
    foreign = [x for x in frames if not _is_under(x.filename, *_CALLERS) and not x.filename.startswith("<frozen")]
    chosen = [frame for frame in foreign if not _is_under(frame.filename, *_INSTALLED)] or foreign
    return f" at {chosen[-1].filename}:{chosen[-1].lineno}" if chosen else ""


def _chain(error: BaseException) -> list[BaseException]:
    """An exception and those that it was raised for. Gymnasium raises a constructor's `TypeError` anew."""
    earlier = error.__cause__ or (error.__context__ if isinstance(error, TypeError) else None)
    return [error, *_chain(earlier)] if earlier else [error]


def _is_under(file: str, *folders: Path | str) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in folders)
