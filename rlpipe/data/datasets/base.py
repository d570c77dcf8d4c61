"""The base class of offline datasets."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gymnasium import Space
from numpy.typing import NDArray

from rlpipe.utils.errors import UsageError

Columns = dict[str, NDArray[Any]]
"""Arrays of equal length by D4RL's names. A part of a Dict or Tuple has a path, such as `observations/image`."""

MASKS, NEXT_MASKS = "infos/action_mask", "next_infos/action_mask"
CHUNK_BYTES = 2**20


class Dataset(ABC):
    """An offline dataset, read in chunks so that only the replay buffer ever holds all of it."""

    name: str
    rows: int
    spaces: tuple[Space[Any], Space[Any]] | None = None
    """The observation space and the action space, if the dataset declares them."""
    env: Mapping[str, Any] | None = None
    """The `env` section of a config for the env that it was recorded in, if it names one. It is not trusted."""
    unused: Sequence[str] = ()
    """The stored columns that are not read."""

    @abstractmethod
    def chunks(self, only: str = "") -> Iterator[Columns]:
        """Consecutive rows, as they were stored. A reader may leave out the columns that do not start with `only`."""

    def where(self, row: int) -> str:
        return f"row {row}"


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, ImportError):
        raise
    except Exception as error:  # parsers raise many kinds of error on a damaged file
        cause = str(error) or type(error).__name__
        raise UsageError(f"Cannot read {what}: {cause}. If it is damaged, restore a copy or record it again") from None


def by_path(value: Any, path: str = "") -> dict[str, Any]:
    """Flatten nested dicts and tuples into their arrays by path, such as `observations/image`."""
    is_record = isinstance(value, tuple) and all(hasattr(part, "shape") or isinstance(part, dict) for part in value)
    if not (isinstance(value, Mapping) or is_record):
        return {path: value}
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {name: x for key, part in pairs for name, x in by_path(part, f"{path}/{key}".lstrip("/")).items()}
