"""The hook specification: all that a middleware may declare, and every call that it may get."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, Generic, TypeVar

from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.utils.errors import UsageError

Middleware = Callable[[Any], Any]
M = TypeVar("M", bound=Middleware)
TaskT = TypeVar("TaskT")


class Role(StrEnum):
    """What a process does in a distributed actor-learner job. It decides which middleware run there."""

    LEARNER = "learner"
    """Updates the model, and writes the run folder."""
    COLLECTOR = "collector"
    """Steps the envs to collect experience; also called an actor or a rollout worker."""
    EVALUATOR = "evaluator"
    """Runs evaluation episodes."""


class Hooks(Generic[TaskT]):
    """The declarations and hooks of a middleware, in the order of their use. Each is optional.

    A middleware has them by name, and need not inherit from this. Subclass `Hooks[Task]` to have them type-checked.
    One that has state also defines both `state_dict()` and `load_state_dict(state)`.
    """

    name: str | None = None
    """Its name in errors, snapshots and the time table. By default it is the function's or the class's."""
    role: Role | None = None
    """The role that a process needs to run it."""
    reads: Iterable[object] = ()
    """The context fields that an earlier middleware must write."""
    writes: Iterable[object] | None = None
    """The context fields that it writes. None means that it may write anything."""
    uses: object = None
    """A `Uses`, with the config, the policy and the envs that it brings to the run."""
    shared: Mapping[str, Any] = {}
    """Named objects with state, which other middleware may hold too. A snapshot saves each once."""
    inner_middleware: Sequence[Middleware] = ()
    """Middleware that it runs itself, through `task.inner(self)`. They get hooks and snapshots like any other."""
    summary_fields: Mapping[str, Any] | None = None
    """JSON values, read at the end and added to `summary.json`."""

    def on_start(self, task: TaskT) -> None:
        """Called once, before the run folder is made. Refuse bad settings here."""

    def on_resume(self, ctx: OnlineRLContext) -> None:
        """Called after a snapshot has loaded."""

    def on_open(self, ctx: OnlineRLContext, resumed: bool) -> None:
        """Called once, when the run folder is ready and before the first iteration."""

    def on_evaluation(self, result: Evaluation) -> None:
        """Called on the learner with each evaluation, wherever it was made. It may add metrics to its `info`."""

    def on_snapshot(self, ctx: OnlineRLContext) -> None:
        """Called before each periodic snapshot."""

    def on_finish(self, ctx: OnlineRLContext) -> None:
        """Called when `task.run()` ends, or is stopped by a first signal, before the last snapshot."""

    def on_final_weights(self, ctx: OnlineRLContext) -> None:
        """Called after the last snapshot, unless the run was stopped or solved. An evaluator reports once more here."""

    def on_failure(self, error: BaseException) -> None:
        """Called when an exception or a second signal ends `task.run()`. The error still propagates."""

    def close(self) -> None:
        """Called on leaving `with task.start()`."""

    def score_weights(self, weights: dict[str, Any], env_step: int, train_iter: int) -> Evaluation | None:
        """For an evaluator: evaluate earlier weights on the present env, after a resume. The learner calls this."""
        return None

    def next_evaluation(self) -> tuple[str, float] | None:
        """For an evaluator: a counter, and its value before which an evaluator node needs no new weights."""
        return None


def middleware(
    *,
    role: Role | str | None = None,
    reads: Iterable[object] = (),
    writes: Iterable[object] | None = None,
    uses: object = None,
    state_dict: Callable[[], Any] | None = None,
    load_state_dict: Callable[[Any], None] | None = None,
    close: Callable[[], None] | None = None,
    name: str | None = None,
) -> Callable[[M], M]:
    """Decorate a function to give it these declarations and hooks, which `Hooks` describes."""
    if (state_dict is None) != (load_state_dict is None):
        raise UsageError("A middleware with state needs both state_dict and load_state_dict")
    declared = {
        "role": role,
        "reads": as_fields(reads),
        "writes": None if writes is None else as_fields(writes),
        "uses": uses,
        "state_dict": state_dict,
        "load_state_dict": load_state_dict,
        "close": close,
        "name": name,
    }

    def declare(function: M) -> M:
        vars(function).update({key: value for key, value in declared.items() if value is not None})
        return function

    return declare


def as_role(role: Role | str) -> Role:
    try:
        return Role(role)
    except ValueError:
        raise UsageError(f"There is no role {role!r}; choose from {', '.join(Role)}") from None


def as_fields(names: Iterable[object]) -> tuple[object, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
