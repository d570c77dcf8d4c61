"""Readings: calls whose results are noted once, and compared before each replay."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import call, is_
from typing import Any, NamedTuple


class Readings(NamedTuple):
    """What one function returned for many arguments. They are in columns, so that a check is one `map`."""

    read: Callable[..., Any]
    by_identity: bool
    columns: list[list[Any]]
    values: list[Any]
    labels: list[str]

    def hold(self) -> bool:
        now = map(self.read, *self.columns)
        try:
            return all(map(is_, now, self.values)) if self.by_identity else list(now) == self.values
        except Exception:  # such as an index past the end of a list that has shrunk
            return False

    def each(self) -> Iterator["Readings"]:
        for at in range(len(self.values)):
            one = slice(at, at + 1)
            yield self._replace(
                columns=[x[one] for x in self.columns], values=self.values[one], labels=self.labels[one]
            )


class QuickCheck:
    """The few readings that are checked before every replay: of numbers, plain tensors, arrays and containers."""

    def __init__(self) -> None:
        self._plain_readers: list[Callable[[], object]] = []
        self._plain_values: list[object] = []
        self._object_readers: list[Callable[[], object]] = []
        self._objects: list[object] = []

    def add(self, by_identity: bool, read: Callable[..., object], *arguments: object) -> None:
        (self._object_readers if by_identity else self._plain_readers).append(partial(read, *arguments))
        (self._objects if by_identity else self._plain_values).append(read(*arguments))

    def holds(self) -> bool:
        try:
            if list(map(call, self._plain_readers)) != self._plain_values:
                return False
            return all(map(is_, map(call, self._object_readers), self._objects))
        except Exception:  # as in `Readings.hold`
            return False
