"""The middleware that join a learner, collectors and evaluators into one job.

Their messages are dicts, each with a `kind`:

    hello     both ways         this node's roles, what it was built for, and its settings
    refusal   learner to other  why the two cannot work together
    update    learner to other  counters and weights; one at the start, and one for each report
    report    other to learner  an iteration's experience or evaluation
    finish    both ways         end the job; to an evaluator, after scoring the last update
    done      other to learner  the answer to `finish`
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.middleware.exchange.follower import Follower
from rlpipe.framework.middleware.exchange.leader import Leader
from rlpipe.framework.runtime import Task, current_task
from rlpipe.utils.errors import UsageError


class ContextExchanger(Bundled):
    """Sends experience and evaluations to the learner, and its counters back. Put it first in the pipeline.

    The learner takes one batch in each iteration. A node gets the weights and counters before it first acts,
    so `skip_n_iter` has no effect. In a lone process this does nothing.
    """

    role = None

    def __init__(self, skip_n_iter: int = 0) -> None:
        self._side: Leader | Follower | None = None

    @property
    def writes(self) -> tuple[object, ...]:  # type: ignore[override]
        task = current_task()
        receives = task.router.is_active and task.has_role(Role.LEARNER) and not task.has_role(Role.COLLECTOR)
        return ("trajectories", "finished_episodes") if receives else ()

    def on_start(self, task: Task) -> None:
        if not task.router.is_active:
            return
        first = next(stage for stage in task.active() if stage.role or stage.middleware is self)
        if first.middleware is not self:
            raise UsageError(f"{first.name} runs before ContextExchanger has brought what it needs; put that first")
        models = [exchanger.model for exchanger in task.find(ModelExchanger)]
        if task.setup.policies and not models:
            raise UsageError("Without ModelExchanger(model), the learner's weights would reach no other node; add it")
        self._side = (Leader if task.has_role(Role.LEARNER) else Follower)(task, models)

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None] | None:
        return self._side.iteration(ctx) if self._side else None

    def on_evaluation(self, result: Evaluation) -> None:
        if isinstance(self._side, Follower):
            self._side.send_evaluation(result)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        if self._side:
            self._side.finish()

    def on_failure(self, error: BaseException) -> None:
        if isinstance(self._side, Leader):
            self._side.abort(error)

    @property
    def summary_fields(self) -> dict[str, Any] | None:  # type: ignore[override]
        return self._side.ledger.summary() if isinstance(self._side, Leader) else None

    def state_dict(self) -> dict[str, Any]:
        return self._side.state_dict() if isinstance(self._side, Leader) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and isinstance(self._side, Leader):
            self._side.load_state_dict(state)


class ModelExchanger(Bundled):
    """Syncs the weights of `model` from the learner to the other nodes, which load the newest between iterations.

    It needs a `ContextExchanger`, whose messages carry the weights.
    """

    role = None

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"ModelExchanger takes the model, an nn.Module, not {type(model).__name__}")
        self.model = model

    def on_start(self, task: Task) -> None:
        if task.router.is_active and not task.find(ContextExchanger):
            raise UsageError("ModelExchanger's weights travel with ContextExchanger's messages; add that before it")

    def __call__(self, ctx: OnlineRLContext) -> None:
        """`ContextExchanger` moves the weights, so that they always match the counters."""
