"""A middleware in a pipeline. This is the one place that reads its declarations and calls its hooks."""

from collections.abc import Callable, Mapping
from inspect import iscoroutinefunction
from typing import Any, Concatenate, ParamSpec, TypeVar

from rlpipe.framework.hooks import Hooks, Middleware, as_fields, as_role
from rlpipe.utils.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


class Stage:
    """One middleware, with its declarations and the time that it has taken."""

    def __init__(self, middleware: Middleware) -> None:
        if not callable(middleware) or isinstance(middleware, type) or iscoroutinefunction(middleware):
            raise UsageError(f"A middleware is a plain function of ctx, or an object to call so, not {middleware!r}")
        self.middleware = self.call = middleware
        self.name = str(self._declared("name") or getattr(middleware, "__name__", type(middleware).__name__))
        role = self._declared("role")
        self.role = None if role is None else as_role(role)
        self.inner: list[Stage] = []
        """The stages of its `inner_middleware`, once a task has them."""
        self.seconds = 0.0

    def __call__(self, ctx: Any) -> Any:
        return self.call(ctx)

    @property
    def reads(self) -> tuple[object, ...]:
        return as_fields(self._declared("reads"))

    @property
    def writes(self) -> tuple[object, ...] | None:
        writes = self._declared("writes")
        return None if writes is None else as_fields(writes)

    @property
    def uses(self) -> object:
        return self._declared("uses")

    @property
    def shared(self) -> Mapping[str, Any]:
        shared = self._declared("shared")
        return shared if isinstance(shared, Mapping) else {}

    @property
    def inner_middleware(self) -> list[Middleware]:
        return list(self._declared("inner_middleware"))

    @property
    def summary_fields(self) -> Mapping[str, Any]:
        fields = self._declared("summary_fields")
        return fields if isinstance(fields, Mapping) else {}

    def call_hook(self, hook: Callable[Concatenate[Hooks[Any], P], T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Call the middleware's own form of a method of `Hooks`, if it has one."""
        own: Callable[P, T] | None = getattr(self.middleware, hook.__name__, None)
        return own(*args, **kwargs) if callable(own) else None

    def _declared(self, name: str) -> Any:
        return getattr(self.middleware, name, getattr(Hooks, name))
