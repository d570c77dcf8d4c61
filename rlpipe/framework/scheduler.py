"""The middleware scheduler: run each in order, then the code after each `yield` in reverse order."""

from collections.abc import Callable, Generator, Iterable, Sequence
from enum import StrEnum
from inspect import iscoroutinefunction
from time import perf_counter
from types import GeneratorType
from typing import Any, TypeVar

from rlpipe.framework.context import Context
from rlpipe.utils.errors import UsageError

Middleware = Callable[[Any], Any]
M = TypeVar("M", bound=Middleware)


class Role(StrEnum):
    """What a process does in a distributed actor-learner job. It decides which middleware run there."""

    LEARNER = "learner"
    """Updates the model, and writes the run folder."""
    COLLECTOR = "collector"
    """Steps the envs to collect experience; also called an actor or a rollout worker."""
    EVALUATOR = "evaluator"
    """Runs evaluation episodes."""


class SkipRest(Exception):
    """Raise this, before any `yield`, to skip the later middleware for one iteration. Suspended generators resume."""


def middleware(
    *,
    role: Role | str | None = None,
    reads: Iterable[object] = (),
    writes: Iterable[object] | None = None,
    state_dict: Callable[[], Any] | None = None,
    load_state_dict: Callable[[Any], None] | None = None,
    close: Callable[[], None] | None = None,
    name: str | None = None,
    takes_tensors: bool | None = None,
) -> Callable[[M], M]:
    """Decorate a function to declare its role, the context fields that it reads and writes, and its state.

    Without `writes`, it may read and write anything. `state_dict` and `load_state_dict` put its state in snapshots,
    and `close` runs when the task closes. With `takes_tensors`, it accepts experience as tensors as well as arrays.
    """
    if (state_dict is None) != (load_state_dict is None):
        raise UsageError("A middleware with state needs both state_dict and load_state_dict")
    declared: dict[str, object] = {"role": role, "reads": _names(reads), "name": name, "close": close}
    declared |= {"writes": writes and _names(writes), "state_dict": state_dict, "load_state_dict": load_state_dict}
    declared["takes_tensors"] = takes_tensors

    def declare(function: M) -> M:
        vars(function).update({key: value for key, value in declared.items() if value is not None})
        return function

    return declare


class Stage:
    """One middleware in a pipeline, with its declarations and the time that it has taken."""

    def __init__(self, middleware: Middleware) -> None:
        if not callable(middleware) or isinstance(middleware, type) or iscoroutinefunction(middleware):
            raise UsageError(f"A middleware is a plain function of ctx, or an object to call so, not {middleware!r}")
        self.middleware = self.call = middleware
        self.name = str(getattr(middleware, "name", None) or getattr(middleware, "__name__", type(middleware).__name__))
        role = getattr(middleware, "role", None)
        self.role = None if role is None else as_role(role)
        self.seconds = 0.0


def run_stages(stages: Iterable[Stage], ctx: Context) -> None:
    """Run one iteration. An exception is thrown into the suspended generators, innermost first; any may handle it."""
    suspended: list[tuple[Stage, Generator[Any, None, Any]]] = []
    error: BaseException | None = None
    try:
        for stage in stages:
            began = perf_counter()
            try:
                result = stage.call(ctx)
                if type(result) is GeneratorType and _advance(result, None):
                    suspended.append((stage, result))
            finally:
                stage.seconds += perf_counter() - began
    except SkipRest:
        pass
    except BaseException as raised:
        error = raised

    for stage, generator in reversed(suspended):
        began = perf_counter()
        try:
            if _advance(generator, error):
                generator.close()
                raise UsageError(f"The middleware {stage.name} yielded twice; a middleware may yield once") from error
            error = None
        except SkipRest:
            error = UsageError(
                f"The middleware {stage.name} raised SkipRest after its yield, when the later middleware have "
                "already run; raise it before the yield, or use return"
            )
        except BaseException as raised:
            error = raised
        stage.seconds += perf_counter() - began
    if error is not None:
        raise error


def check_order(stages: Sequence[Stage], ctx: Context) -> None:
    """Refuse a pipeline in which a middleware reads what no earlier one writes."""
    written: list[object] = []
    for position, stage in enumerate(stages):
        for needed in _names(getattr(stage.middleware, "reads", ())):
            writer = ctx.missing(needed) if isinstance(needed, str) else getattr(needed, "writer", "its writer")
            if writer is None or needed in written:
                continue
            what = f"ctx.{needed}" if isinstance(needed, str) else str(needed)
            later = [each for each in stages[position + 1 :] if needed in (_writes(each) or ())]
            fix = f"move {later[0].name} before it" if later else f"add {writer} before it"
            raise UsageError(f"{stage.name} reads {what}, but no earlier middleware writes that; {fix}")
        if (writes := _writes(stage)) is None:
            return  # it may write anything
        written += writes


def as_role(role: Role | str) -> Role:
    try:
        return Role(role)
    except ValueError:
        raise UsageError(f"There is no role {role!r}; choose from {', '.join(Role)}") from None


def _advance(generator: Generator[Any, None, Any], error: BaseException | None) -> bool:
    """Resume a generator, and return whether it has yielded."""
    try:
        next(generator) if error is None else generator.throw(error)
    except StopIteration:
        return False
    return True


def _writes(stage: Stage) -> tuple[object, ...] | None:
    writes = getattr(stage.middleware, "writes", None)
    return None if writes is None else _names(writes)


def _names(names: Iterable[object]) -> tuple[object, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
