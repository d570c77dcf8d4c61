"""Access to the attributes of envs that another thread, or another process, steps."""

import threading
from dataclasses import replace
from typing import Any, NoReturn, cast

from rlpipe.envs.attributes import Request
from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.base import EnvManager
from rlpipe.utils.errors import UsageError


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
        if request.kind == "get":
            _refuse_reading(f"get_attr({request.name!r})")
        self._envs.submit(replace(request, after_reset=True))  # as the real envs have been reset
        return cast(list[Any], _NoResults(request.name))

    def state_dict(self) -> dict[str, Any] | None:
        """The changes so far, or None if there are none."""
        return self._envs.state_dict()["manager"] if self.changes.count else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            self._envs.replay({"envs": None, "manager": state}, None)


class _NoResults:
    """What `call` returns on a learner. The collectors make the call later, so any use of its results is an error."""

    def __init__(self, method: str) -> None:
        self._method = method

    def _refuse(self, *_: object) -> NoReturn:
        _refuse_reading(f"the result of call({self._method!r})")

    __getitem__ = __iter__ = __len__ = __eq__ = __str__ = _refuse


def _refuse_reading(what: str) -> NoReturn:
    raise UsageError(
        f"A learner cannot read {what}, since its collectors step the envs. Put the value in the env's info and name "
        "it in env.info_keys, or read it in a middleware with the collector's role"
    )
