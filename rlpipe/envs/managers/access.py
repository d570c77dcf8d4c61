"""`get_attr`, `set_attr` and `call`, which managers and their views share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlpipe.envs.attributes import Request
from rlpipe.utils.errors import UsageError

Indices = int | Iterable[int] | None


class EnvAccess(ABC):
    """Access to the attributes and methods of several envs."""

    num_envs: int
    """The number of envs."""

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        """Return an attribute of each env, or of those in `indices`, looking through all wrappers."""
        return self.submit(Request("get", name, indices=self._indices(indices)))

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute that the envs have. It is set again after a resume, and in a restarted worker."""
        self.submit(Request("set", name, (value,), indices=self._indices(indices)))

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, and return the results. It is called again after a resume, as `set_attr` is."""
        return self.submit(Request("call", name, args, kwargs, self._indices(indices)))

    @abstractmethod
    def submit(self, request: Request) -> list[Any]:
        """Carry out one of those requests, and return the envs' answers."""

    def _indices(self, indices: Indices) -> list[int] | None:
        if indices is None:
            return None
        listed = np.ravel(indices if isinstance(indices, int | np.integer) else list(indices)).tolist()
        if not listed or not all(type(index) is int and 0 <= index < self.num_envs for index in listed):
            raise UsageError(f"indices is {indices!r}, but the envs are numbered from 0 to {self.num_envs - 1}")
        return list(listed)
