"""Access to the attributes of envs that another thread, or another process, steps."""

import logging
import threading
from dataclasses import replace
from functools import cache
from typing import Any

from rlpipe.envs.attributes import Request
from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.base import EnvManager

log = logging.getLogger(__name__)


class QueuedEnvs(EnvAccess):
    """Envs that a second thread steps, as seen from the thread that makes this view.

    `at_rest` is set whenever no rollout is under way. During one, `set_attr` is queued, and `get_attr` and `call` wait
    for its end. Call `flush` after each rollout. Requests from other threads go straight to the envs.
    """

    def __init__(self, envs: EnvManager, at_rest: threading.Event) -> None:
        self.num_envs, self._envs, self._at_rest = envs.num_envs, envs, at_rest
        self._thread = threading.get_ident()
        self._queued: list[Request] = []

    def submit(self, request: Request) -> list[Any]:
        if threading.get_ident() == self._thread:
            if request.kind == "set" and not self._at_rest.is_set():
                self._queued.append(request.copy())
                return []
            self.flush()
        return self._envs.submit(request)

    def flush(self) -> None:
        """Wait for the rollout under way, and then make the queued changes."""
        self._at_rest.wait()
        queued, self._queued = self._queued, []
        for request in queued:
            self._envs.submit(request)


class IdleEnvs(EnvAccess):
    """A learner's copies of the envs that its collectors step. They check each change, and log it for the collectors.

    The log is the manager's, so all views of one manager agree.
    """

    def __init__(self, envs: EnvManager) -> None:
        self.num_envs, self.changes, self._envs = envs.num_envs, envs.changes, envs

    def submit(self, request: Request) -> list[Any]:
        answers = self._envs.submit(replace(request, after_reset=True))  # as the real envs have been reset
        if request.kind != "set":
            _warn_of_idle_envs()
        return answers

    def state_dict(self) -> dict[str, Any] | None:
        """The changes so far, or None if there are none."""
        return self._envs.state_dict()["manager"] if self.changes.count else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            self._envs.replay({"envs": None, "manager": state}, None)


@cache
def _warn_of_idle_envs() -> None:
    log.warning(
        "On a learner, get_attr and call return the values of idle copies of the collectors' envs. "
        "To read what the real ones do, put it in their info, and name it in env.info_keys"
    )
