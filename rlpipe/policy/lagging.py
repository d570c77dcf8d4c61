"""The copy of a policy that acts on the collector's thread under `async_mode`, while the original learns."""

import copy
from contextlib import AbstractContextManager
from functools import cached_property
from threading import Thread
from typing import Any

from rlpipe.policy.base import Policy
from rlpipe.utils.errors import UsageError


class LaggingCopy:
    """A copy that acts in a policy's place on `thread`. It follows the policy's networks, settings and data.

    What acting changes stays in the copy, and is saved with it.
    """

    def __init__(self, source: Policy[Any], thread: Thread) -> None:
        assert thread.ident is not None
        self._source, self._thread_id = source, thread.ident
        self._seen: dict[str, Any] = {}

    def refresh(self) -> None:
        """Sync the copy with its source, and let it act."""
        self._copy.live_settings.follow(self._source.live_settings)
        self._copy.follow_state(self._source, self._seen)
        self._copy.compute_backend.act_beside_the_learner()
        for policy in (self._source, self._copy):
            policy.acting_copies[self._thread_id] = self._copy

    def withdraw(self) -> None:
        """Take the copy out of its source, when the thread ends."""
        self._source.acting_copies.pop(self._thread_id, None)

    def running(self) -> AbstractContextManager[None]:
        """The context in which the thread must act, with the copy's device and precision."""
        return self._copy.compute_backend.running()

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        return {name: part for name, part in self._copy.state_dict().items() if name in ("compute_backend", "(data)")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.refresh()
        self._copy.load_state_dict(state)

    @cached_property
    def _copy(self) -> Policy[Any]:
        self._source.state_dict()  # which notes the first values, so that the copy knows which have changed
        try:
            return copy.deepcopy(self._source)
        except (TypeError, RuntimeError) as error:
            raise UsageError(f"async_mode acts with a copy of the policy, which cannot be made: {error}") from None
