"""The base class of offline datasets."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NoReturn

from gymnasium import Space
from numpy.typing import NDArray

from rlpipe.utils.errors import UsageError

Columns = dict[str, NDArray[Any]]
"""Arrays of equal length by D4RL's names. A part of a Dict or Tuple has a path, such as `observations/image`.

There may also be `dones`, which flags an end of either kind, and `episodes`, which flags where an id changes.
"""

MASKS, NEXT_MASKS = "infos/action_mask", "next_infos/action_mask"
CHUNK_BYTES = 2**20
_MOST_LISTED = 15


class Dataset(ABC):
    """An offline dataset, read in chunks so that only the replay buffer ever holds all of it."""

    name: str
    rows: int
    spaces: tuple[Space[Any], Space[Any]] | None = None
    """The observation space and the action space, if the dataset declares them."""
    env: Mapping[str, Any] | None = None
    """The `env` section of a config for the env that it was recorded in, if it names one. It is not trusted."""
    eval_env: Mapping[str, Any] | None = None
    """The same for the env in which it is meant to be evaluated, if that is another."""
    lists_all_wrappers = False
    """Whether the `wrappers` of these sections come from a Gymnasium spec. That includes those which the id applies
    by itself, and has None for arguments that were not recorded."""
    has_dtypes = True
    """Whether integers were stored as such. In text, 20 may be a float."""
    has_exact_shapes = False
    """Whether inferred spaces keep the columns' axes of length 1."""
    unused: Sequence[str] = ()
    """The stored columns that are not read."""

    @abstractmethod
    def chunks(self, only: str = "") -> Iterator[Columns]:
        """Consecutive rows, as they were stored. A reader may leave out the columns that do not start with `only`."""

    def where(self, row: int) -> str:
        return f"row {row}"

    def fail(self, column: str, row: int, what: str) -> NoReturn:
        raise UsageError(f"In the dataset {self.name}, {self.where(row)} of the column {column} holds {what}")


def listed(names: Collection[str]) -> str:
    """The first few names, for a message."""
    text = ", ".join(name[:60] for name in islice(names, _MOST_LISTED)) or "none"
    return f"{text} and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else text


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, ImportError):
        raise
    except Exception as error:  # parsers raise many kinds of error on a damaged file
        cause = str(error)[:300] or type(error).__name__
        raise UsageError(f"Cannot read {what}: {cause}. If it is damaged, restore a copy or record it again") from None


def by_path(value: Any, path: str = "") -> dict[str, Any]:
    """Flatten nested dicts and tuples into their arrays by path, such as `observations/image`."""
    is_record = isinstance(value, tuple) and all(hasattr(part, "shape") or isinstance(part, dict) for part in value)
    if not (isinstance(value, Mapping) or is_record):
        return {path: value}
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {name: x for key, part in pairs for name, x in by_path(part, f"{path}/{key}".lstrip("/")).items()}
