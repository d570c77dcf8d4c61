"""The state of a middleware that has no `state_dict`: its attributes, saved as a policy's are."""

import inspect
import zlib
from collections.abc import Container
from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.framework.context import Context
from rlpipe.framework.hooks import Hooks, Middleware
from rlpipe.policy.base import Policy
from rlpipe.policy.state import DATA, AttributeState, encoded, is_opaque


class MiddlewareAttributes:
    """Saves the attributes that have changed since it was made. The others come from the resumed script."""

    def __init__(self, owner: object, saved_elsewhere: Container[int]) -> None:
        self._saved_elsewhere = saved_elsewhere
        self._state = AttributeState(owner, set(inspect.get_annotations(Hooks)), self._is_left_out)
        self._state.begin()
        self._first_arrays = self._array_checksums()
        self._first_opaque = self._opaque_paths()

    @classmethod
    def of(cls, middleware: Middleware, saved_elsewhere: Container[int]) -> "MiddlewareAttributes | None":
        """Return None for a function, and for an object that saves its own state."""
        owner = middleware.__self__ if inspect.ismethod(middleware) else middleware
        if inspect.isroutine(owner) or isinstance(owner, type) or hasattr(owner, "state_dict"):
            return None
        return cls(owner, saved_elsewhere) if hasattr(owner, "__dict__") else None

    def state_dict(self) -> dict[str, Any]:
        state = self._state.gather()
        for path, _ in self._array_checksums().items() & self._first_arrays.items():
            state.get(DATA, {}).pop(path, None)
        # A flag such as `is_open` must not come back without the object that was made with it.
        return {"state": state, "unsaved": sorted(self._opaque_paths() - self._first_opaque)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for path in set(saved["unsaved"]) - self._opaque_paths():
            self._state.refuse_to_restore(path)
        self._state.restore(saved["state"], None)

    def _is_left_out(self, value: object) -> bool:
        cannot_load = hasattr(value, "state_dict") and not hasattr(value, "load_state_dict")
        return cannot_load or id(value) in self._saved_elsewhere or isinstance(value, Policy | ReplayBuffer | Context)

    def _array_checksums(self) -> dict[str, int]:
        arrays = {path: x for path, x in self._state.values().items() if isinstance(x, np.ndarray | Tensor)}
        return {path: zlib.crc32(encoded(value)) for path, value in arrays.items() if not is_opaque(value)}

    def _opaque_paths(self) -> set[str]:
        return {path for path, value in self._state.values().items() if is_opaque(value)}
