"""The attributes through which a session, and other middleware, find what a middleware holds."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class HasConfig(Protocol):
    cfg: object


@runtime_checkable
class HasPolicy(Protocol):
    policy: object


@runtime_checkable
class HasEnvs(Protocol):
    envs: object


@runtime_checkable
class HasDescription(Protocol):
    description: object


@runtime_checkable
class HasBudget(Protocol):
    env_step_budget: int | None


@runtime_checkable
class HasSummary(Protocol):
    summary_fields: dict[str, Any] | None


@runtime_checkable
class CollectsAtRandom(Protocol):
    random_collect_size: int


@runtime_checkable
class Evaluates(Protocol):
    next_evaluation: float

    def evaluate(self, ctx: Any) -> None:
        """Evaluate now, whether or not that is due, and set `ctx.eval_output`."""
