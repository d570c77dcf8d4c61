"""The base class of `Task`: its middleware, context and roles. `runtime.Task` adds the loop."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from rlpipe.envs.managers.access import EnvAccess
from rlpipe.envs.managers.base import EnvManager
from rlpipe.envs.managers.views import IdleEnvs, QueuedEnvs
from rlpipe.framework.context import Context, OnlineRLContext
from rlpipe.framework.scheduler import Middleware, Role, Stage, as_role, run_stages
from rlpipe.utils.errors import UsageError

Wrapper = Callable[[Middleware], Middleware]
T = TypeVar("T")


class TaskCore:
    role = Role
    """The `Role` enum, as in `task.role.LEARNER`."""

    def _clear(self, ctx: Context | None) -> None:
        self.ctx: Any = OnlineRLContext() if ctx is None else ctx
        """The context of the current iteration."""
        self.finish = False
        """Set this to end the run after the present iteration."""
        self.run_path: Path | None = None
        """The run folder's path on the learner's machine, or None before `run` begins."""
        self.roles: set[Role] = set()
        self.queued_envs: QueuedEnvs | None = None
        self.logged: list[tuple[str, float]] = []
        """What `log` has been given in this iteration."""
        self._pipeline: list[Stage] = []
        self._stages: list[Stage] = []  # those, and the ones that are only called through a composed pipeline
        self._wrappers: list[Wrapper] = []

    def use(self, middleware: Middleware) -> Self:
        """Append a middleware to the pipeline."""
        self._pipeline += self._adopt(middleware)
        return self

    def use_wrapper(self, wrapper: Wrapper) -> Self:
        """Wrap every middleware, including those added later, as `wrapper(middleware)`. The last is outermost."""
        self._wrappers.append(wrapper)
        for stage in self._stages:
            stage.call = wrapper(stage.call)
        return self

    def serial(self, *middleware: Middleware) -> "Pipeline":
        """Compose several middleware into one."""
        return Pipeline(self, [stage for each in middleware for stage in self._adopt(each)])

    def wrap(self, middleware: Middleware) -> "Pipeline":
        """Register a middleware for another middleware to call, so that it is wrapped, timed and closed too."""
        return self.serial(middleware)

    @property
    def envs(self) -> EnvAccess:
        """The collector's env manager (vector env), with `get_attr`, `set_attr` and `call`."""
        if (envs := self.collector_envs) is None:
            raise UsageError("This task has no envs; use task.envs inside a middleware, in a pipeline with a collector")
        if not self.has_role(Role.COLLECTOR):
            return IdleEnvs(envs)
        return self.queued_envs or envs

    @property
    def collector_envs(self) -> EnvManager | None:
        held = (getattr(stage.middleware, "envs", None) for stage in self._stages if stage.role is Role.COLLECTOR)
        return next((envs for envs in held if isinstance(envs, EnvManager)), None)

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
        return [s for s in (self._stages if stages is None else stages) if s.role is None or self.has_role(s.role)]

    def find(self, kind: Callable[..., T]) -> list[T]:
        """The middleware, of any role, that are instances of a class or of a runtime-checkable protocol."""
        return [cast(T, stage.middleware) for stage in self._stages if isinstance(stage.middleware, cast(type, kind))]

    def close(self) -> None:
        """Close every middleware in reverse order, even if some raise."""
        stages, self._stages, self._pipeline = self._stages, [], []
        with ExitStack() as stack:
            for each in {id(stage.middleware): stage.middleware for stage in stages}.values():
                if hasattr(each, "close"):
                    stack.callback(each.close)

    def _adopt(self, middleware: Middleware) -> list[Stage]:
        if isinstance(middleware, Pipeline) and middleware.task is self:
            return middleware.stages
        stage = Stage(middleware)
        for wrapper in self._wrappers:
            stage.call = wrapper(stage.call)
        self._stages.append(stage)
        return [stage]


class Pipeline:
    """Composed middleware. Given to `task.use`, they take their places in the pipeline as if added one by one.

    Called, they run to their end, including what follows a `yield`.
    """

    def __init__(self, task: TaskCore, stages: list[Stage]) -> None:
        self.task, self.stages = task, stages

    def __call__(self, ctx: Context) -> None:
        run_stages(self.task.active(self.stages), ctx)
