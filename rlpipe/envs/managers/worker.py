"""The entry point of an env worker process. As a separate module, it imports neither the user's script nor torch.

A request is `(name of a method of Group, arguments)`. Its reply is `(None, result)` or `(error class, message)`.
The first request, `open`, makes the group, and the end of the connection closes it.
"""

import fcntl
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import closing, suppress
from functools import partial
from typing import Any

import gymnasium

from rlpipe.envs.managers.channel import Channel
from rlpipe.envs.managers.runner import EnvFactory, EnvRunner
from rlpipe.envs.managers.seeded import SeededGroup
from rlpipe.envs.options import EnvOptions
from rlpipe.envs.spaces.description import EnvDescription
from rlpipe.utils.errors import RunError, UsageError


class _TrackedRunner(EnvRunner):
    """Records its index before each call to the env, so that the manager can name the env that crashed or hung."""

    def __init__(self, channel: Channel, factory: EnvFactory, options: EnvOptions, index: int) -> None:
        self._channel, self._index = channel, index
        channel.busy_env = index
        super().__init__(factory, options)

    def reset(self, seed: int | None = None) -> Any:
        self._channel.busy_env = self._index
        return super().reset(seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, bool]:
        self._channel.busy_env = self._index
        return super().step(action)


def _make_env(pickled: bytes, specs: dict[str, bytes]) -> Any:
    """Make an env. The manager's specs are loaded only if an id is unregistered, since they may import anything."""
    factory = pickle.loads(pickled)
    try:
        return factory()
    except Exception as error:
        if not any(isinstance(each, gymnasium.error.UnregisteredEnv) for each in (error, error.__context__)):
            raise
    for env_id in specs.keys() - gymnasium.registry.keys():
        with suppress(Exception):  # if this is the spec that is needed, the factory raises again below
            gymnasium.registry.setdefault(env_id, pickle.loads(specs[env_id]))
    return factory()


class _WorkerGroup(SeededGroup):
    def __init__(
        self,
        channel: Channel,
        factories: list[bytes],
        specs: dict[str, bytes],
        options: EnvOptions,
        first: int,
        description: EnvDescription | None,
    ) -> None:
        super().__init__([partial(_make_env, factory, specs) for factory in factories], options, first, description)
        self._channel = channel

    def _new_runner(self, factory: EnvFactory, index: int) -> EnvRunner:
        return _TrackedRunner(self._channel, factory, self._options, index)


def _serve(channel: Channel) -> None:
    group = _WorkerGroup(channel, *channel.receive()[1])
    with closing(group):
        channel.send((None, None))
        while True:
            method, arguments = channel.receive()
            try:
                reply: tuple[Any, Any] = None, getattr(group, method)(*arguments)
            except UsageError as error:
                reply = UsageError, str(error)
            except RunError as error:
                trace = traceback.format_exception(error.__cause__) if error.__cause__ else []
                reply = RunError, f"{error}\n{''.join(trace)}".rstrip()
            try:
                channel.send(reply, method == "step")
            except (pickle.PicklingError, TypeError) as error:
                channel.send((UsageError, f"That value cannot be sent from an env's worker process: {error}"))


def _die_with_manager(lifeline: int) -> None:
    """Kill this process, and any that its envs started, when the manager's end of the pipe `lifeline` closes."""
    if sys.platform == "linux":
        # The kernel sends this even while an env is stuck holding the GIL. PR_SET_PDEATHSIG would too,
        # but also when the thread that started us ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(socket: int, memory: int, lifeline: int) -> None:
    for descriptor in (socket, memory, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_manager(lifeline)
    # A cluster's scheduler signals every process of a job, but the manager needs its envs until it has stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited by an env's children
    with suppress(EOFError, ConnectionError):
        _serve(Channel(socket, memory))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
