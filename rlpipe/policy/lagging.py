"""The copy of a policy that acts on the collector's thread under `async_mode`, while the original learns."""

import copy
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from rlpipe.utils.errors import RunError, UsageError

P = TypeVar("P")


@dataclass
class Sideline:
    """The state of the collector's thread under `async_mode`."""

    copies: dict[int, Any]
    """The acting copies of policies, keyed by the `id` of their originals."""
    is_cancelled: bool = False


sideline: ContextVar[Sideline | None] = ContextVar("sideline", default=None)


def acting_copy(policy: P) -> P:
    """The policy with which this thread may act."""
    if (side := sideline.get()) is None:
        return policy
    if side.is_cancelled:
        raise RunError("The learner has failed")
    if id(policy) not in side.copies and not any(policy is each for each in side.copies.values()):
        raise UsageError("Under async_mode, a middleware that acts must hold its policy as the attribute `policy`")
    found: P = side.copies.get(id(policy), policy)
    return found


class LaggingCopy:
    """A copy of a policy for acting, synced with its networks, its settings and any data that learning changes.

    What acting changes stays in the copy, and is saved with it.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self._copy: Any = None
        self._seen: dict[str, Any] = {}

    def refreshed(self) -> Any:
        """Sync the copy with its source, and return it."""
        self._follow()
        return self._copy

    def state_dict(self) -> dict[str, Any]:
        self._follow()
        return {name: part for name, part in self._copy.state_dict().items() if name in ("compute_backend", "(data)")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._follow()
        self._copy.load_state_dict(state)

    def _follow(self) -> None:
        source = self.source
        if self._copy is None:
            source.state_dict()  # which notes the first values, so that the copy knows which have changed
            try:
                self._copy = copy.deepcopy(source)
            except (TypeError, RuntimeError) as error:
                raise UsageError(f"async_mode acts with a copy of the policy, which cannot be made: {error}") from None
        self._copy.live_settings.follow(source.live_settings)
        self._copy.follow_state(source, self._seen)
