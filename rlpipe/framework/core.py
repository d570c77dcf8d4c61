"""The base class of `Task`: its middleware, context and roles. `runtime.Task` adds the loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rlpipe.framework.context import Context, OnlineRLContext
from rlpipe.framework.hooks import Hooks, Middleware, Role, as_role
from rlpipe.framework.scheduler import run_stages
from rlpipe.framework.stage import Stage
from rlpipe.utils.errors import UsageError

Wrapper = Callable[[Middleware], Middleware]
P = ParamSpec("P")
T = TypeVar("T")


class TaskCore:
    role = Role
    """The `Role` enum, as in `task.role.LEARNER`."""

    def _clear(self, ctx: Context | None) -> None:
        self.ctx: Any = OnlineRLContext() if ctx is None else ctx
        """The context of the current iteration."""
        self.finish = False
        """Set this to end the run after the present iteration."""
        self.solved = False
        """Set this with `finish` if the run has reached its goal. Its status is then `solved`."""
        self.run_path: Path | None = None
        """The run folder's path on the learner's machine, or None before `run` begins."""
        self.roles: set[Role] = set()
        self.logged: list[tuple[str, float]] = []
        """What `log` has been given in this iteration."""
        self.stages: list[Stage] = []
        """Every middleware of any role, with its `name`, `role` and `middleware`, including those inside others."""
        self._pipeline: list[Stage] = []
        self._wrappers: list[Wrapper] = []

    def use(self, middleware: Middleware) -> Self:
        """Append a middleware to the pipeline."""
        self._pipeline += self._adopt(middleware)
        return self

    def use_wrapper(self, wrapper: Wrapper) -> Self:
        """Wrap every middleware, including those added later, as `wrapper(middleware)`. The last is outermost."""
        self._wrappers.append(wrapper)
        for stage in self.stages:
            stage.call = wrapper(stage.call)
        return self

    def serial(self, *middleware: Middleware) -> "Pipeline":
        """Compose several middleware into one."""
        return Pipeline(self, [stage for each in middleware for stage in self._adopt(each)])

    def wrap(self, middleware: Middleware) -> "Pipeline":
        """Register a middleware for another middleware to call, so that it is wrapped, timed and closed too."""
        return self.serial(middleware)

    def inner(self, holder: object) -> "Pipeline":
        """Return the `inner_middleware` of `holder` as one middleware, for it to call."""
        return Pipeline(self, next(stage.inner for stage in self.stages if stage.middleware is holder))

    def log(self, name: str, value: Any) -> None:
        """Record a metric. Its mean since the last row goes to the display, `metrics.jsonl` and TensorBoard."""
        try:
            self.logged.append((name + "", float(value.item() if hasattr(value, "item") else value + 0)))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"task.log takes a name and one number, such as a mean, not {name!r} and {value!r:.80}"
            ) from None

    def has_role(self, role: Role | str) -> bool:
        """Whether this node has `role`. A task that was given no role has them all."""
        return as_role(role) in (self.roles or Role)

    def active(self, stages: Iterable[Stage] | None = None) -> list[Stage]:
        """The stages whose role this node has."""
        return [s for s in (self.stages if stages is None else stages) if s.role is None or self.has_role(s.role)]

    def find(self, kind: type[T]) -> list[T]:
        """The middleware, of any role, that are instances of a class."""
        return [stage.middleware for stage in self.stages if isinstance(stage.middleware, kind)]

    def call_hook(
        self, hook: Callable[Concatenate[Hooks[Any], P], T | None], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Call a method of `Hooks` on each middleware of this node's roles. Return the results that are not None."""
        results = [stage.call_hook(hook, *args, **kwargs) for stage in distinct(self.active())]
        return [result for result in results if result is not None]

    def close(self) -> None:
        """Close every middleware in reverse order, even if some raise."""
        stages, self.stages, self._pipeline = self.stages, [], []
        with ExitStack() as stack:
            for stage in distinct(stages):
                stack.callback(stage.call_hook, Hooks.close)

    def _adopt(self, middleware: Middleware) -> list[Stage]:
        if isinstance(middleware, Pipeline | Stage):
            stages = middleware.stages if isinstance(middleware, Pipeline) else [middleware]
            if not all(stage in self.stages for stage in stages):
                raise UsageError("These middleware were composed by another task; use current_task().serial(...)")
            return stages
        stage = Stage(middleware)
        for wrapper in self._wrappers:
            stage.call = wrapper(stage.call)
        stage.inner = self.serial(*stage.inner_middleware).stages
        self.stages.append(stage)
        return [stage]


class Pipeline:
    """Composed middleware. Given to `task.use`, they take their places in the pipeline as if added one by one.

    Called, they run to their end, including what follows a `yield`.
    """

    def __init__(self, task: TaskCore, stages: list[Stage]) -> None:
        self.task, self.stages = task, stages

    def __call__(self, ctx: Context) -> bool:
        """Run them, and return whether all ran: False if one raised `SkipRest`."""
        return run_stages(self.task.active(self.stages), ctx)


def distinct(stages: Iterable[Stage]) -> list[Stage]:
    """One stage for each middleware, since a pipeline may use one twice."""
    return list({id(stage.middleware): stage for stage in stages}.values())


def unnested(stages: Iterable[Stage]) -> Iterator[Stage]:
    """Each stage, and then those inside it."""
    for stage in stages:
        yield stage
        yield from unnested(stage.inner)
