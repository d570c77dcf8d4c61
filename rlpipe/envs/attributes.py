"""Getting, setting and calling env attributes, with a log that replays the changes after a resume or restart."""

import copy
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium

from rlpipe.envs.legacy import LegacyEnv
from rlpipe.envs.spaces import masks
from rlpipe.utils import arrays
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)


def owner_of(env: Any, name: str) -> Any:
    """The outermost of an env's wrappers, or else the env itself, that has this attribute. None if none has."""
    while name not in vars(env) and not hasattr(type(env), name):
        inner = vars(env).get("_env" if isinstance(env, LegacyEnv) else "env", vars(env).get("aec_env"))
        if not hasattr(inner, "step"):
            return env if hasattr(env, name) else None
        env = inner
    return env


def mask_owner(env: Any) -> Any:
    """The layer whose `action_masks()` holds for the env's own actions, or None."""
    owner = owner_of(env, masks.METHOD)
    if not callable(getattr(owner, masks.METHOD, None)):
        return None
    while env is not owner and isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.ActionWrapper) or env.action_space != env.env.action_space:
            log.warning(
                "%s changes the actions, so the env's action_masks() is not used; give it one too", type(env).__name__
            )
            return None
        env = env.env
    return owner


@dataclass
class Request:
    """One `get_attr`, `set_attr` or `call`. `has` asks whether an attribute exists, and `has_method` a method."""

    kind: Literal["has", "has_method", "get", "set", "call"]
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    indices: list[int] | None = None
    number: int = 0
    """Its number in the `ChangeLog`, from 1, by which an env applies each change only once."""
    step: int = 0
    """The number of steps that the manager had taken, or -1 if it came before the last reset."""
    after_reset: bool = False
    """Whether the envs had been reset by then. A new env is reset first too, since that may define what it needs."""
    is_data: bool = False
    """Whether its arguments can be copied, saved and sent to another node."""

    def __post_init__(self) -> None:
        if not self.is_data:
            with suppress(UsageError):
                arrays.split([self.args, self.kwargs], [])
                self.is_data = True

    def is_for(self, index: int) -> bool:
        return self.indices is None or index in self.indices

    def copy(self) -> "Request":
        return copy.deepcopy(self) if self.is_data else self

    def apply(self, env: Any) -> Any:
        owner = owner_of(env, self.name)
        if self.kind == "has":
            return owner is not None
        if self.kind == "has_method":
            return owner is not None and callable(getattr(owner, self.name))
        if self.kind == "set":  # after a resume, the env may define it only later, in `reset`
            return setattr(env.unwrapped if owner is None else owner, self.name, *self.args)
        value = getattr(owner, self.name)
        return value(*self.args, **self.kwargs) if self.kind == "call" else value


arrays.register(Request, "Request", vars, lambda values: Request(**values))


class ChangeLog:
    """Every `set_attr` and `call` so far, for envs that are made anew: after a resume, or in a restarted worker."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.count = 0

    def add(self, request: Request) -> None:
        """Log a change that the envs have made."""
        self.requests.append(request.copy())  # the caller may go on to change its value
        self.count = request.number

    def since(self, number: int) -> list[Request]:
        """The changes with a higher number."""
        if number >= self.count:
            return []
        return [each for each in self.requests if each.number > number]

    def forget_overwritten(self, before_step: int) -> None:
        """Of the changes before that step, drop each value that was set again with no call in between."""
        kept, overwritten = [], set[tuple[str, str]]()
        for request in reversed(self.requests):
            target = request.name, repr(request.indices)
            if request.kind == "call":
                overwritten.clear()
            elif request.step < before_step:
                if target in overwritten:
                    continue
                overwritten.add(target)
            kept.append(request)
        self.requests = kept[::-1]

    def shift(self, steps: int | None) -> None:
        """Renumber the changes' steps relative to `steps`. With None, mark them all as made before the reset."""
        self.requests = [replace(x, step=-1 if steps is None else x.step - steps) for x in self.requests]
