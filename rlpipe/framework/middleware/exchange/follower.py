"""A collector's or an evaluator's side of the exchange."""

import logging
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from rlpipe.data.batch import Batch, to_arrays
from rlpipe.data.columns import count_transitions
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.hooks import Hooks, Role
from rlpipe.framework.middleware.exchange.agreement import build_of, shared_settings
from rlpipe.framework.middleware.exchange.side import Side
from rlpipe.framework.router.link import Link
from rlpipe.framework.runtime import Task
from rlpipe.framework.scheduler import SkipRest
from rlpipe.utils.errors import RunError, UsageError

log = logging.getLogger(__name__)


def _size(trajectories: object) -> int:
    """Count the transitions, for a user's collector that does not update `ctx.env_step`."""
    return count_transitions(trajectories) if isinstance(trajectories, Batch) else 0


class Follower(Side):
    """Credit-based flow control: each iteration spends a credit, and the learner returns one for each report."""

    def __init__(self, task: Task, models: list[nn.Module]) -> None:
        super().__init__(task, models)
        self._learner: Link | None = None
        self._deadline: float | None = None  # for a learner that has left to return
        self._credit = self._sent = self._weights_from = self._env_changes = 0
        self._counters: dict[str, int] = {}
        self._weights: tuple[int, list[dict[str, Any]]] | None = None
        self._dismissed = self._owes_evaluation = False
        self._evaluated_at: dict[str, int] | None = None  # the counters of the newest evaluation

    def iteration(self, ctx: OnlineRLContext) -> Iterator[None]:
        self.wait_until(self._may_go_on, self._awaited)
        if self.ending or (learner := self._learner) is None:
            raise SkipRest
        self._credit -= 1
        self._load_update(ctx)
        began, counters = ctx.env_step, self._counters
        yield
        if ctx.eval_output is not None:
            self._evaluated_at = counters
        self._report(learner, ctx, ctx.env_step - began or _size(ctx.trajectories))

    def finish(self) -> None:
        if self._learner:
            if self._owes_evaluation and not (self.task.solved or self.task.stop_requested):
                self._evaluate_final_weights()
            if self.task.finish and not self._dismissed:  # as in one process, any middleware may end the run
                self.send(self._learner, "finish", solved=self.task.solved)
            self.send(self._learner, "done", sent=self._sent, solved=self.task.solved)
        if self._dismissed:  # not sooner, or the launcher would wait without limit for an evaluation that hangs
            self.router.report(job_over=True)

    def send_evaluation(self, result: Evaluation) -> None:
        """Send an evaluation that was made outside an iteration."""
        if self._learner:
            self.send(self._learner, "report", trajectories=None, evaluation=result, waits_for=None)

    def handle(self, link: Link, kind: str, message: dict[str, Any]) -> None:
        if kind == "joined":
            build, settings = build_of(self.task.setup, self.models), shared_settings(self.task.setup)
            evaluates = self.task.has_role(Role.EVALUATOR) and self.pipeline_evaluates
            self.greet(link, build=build, settings=settings, evaluates=evaluates)
        elif kind == "hello" and Role.LEARNER in message["roles"]:
            if self._learner is not None and self._learner.node_id != link.node_id:
                log.warning("Ignoring a second learner, node %d", link.node_id)
            else:
                self._learner, self._deadline, self._credit, self._sent = link, None, 0, 0
        elif kind == "finish" and self._learner in (link, None):
            if "error" in message:
                self._give_up(f"The learner failed: {message['error']}")
            self.task.finish = self._dismissed = True
            self._owes_evaluation = message.get("evaluate", False)
        elif link is not self._learner:
            return
        elif kind == "refusal":
            raise UsageError(f"The learner refuses this node: {message['reason']}")
        elif kind == "update":
            self._take(message)
        elif not self.ending:
            self._lose_learner(kind)

    def _load_update(self, ctx: OnlineRLContext) -> None:
        vars(ctx).update(self._counters)
        if self._weights:
            (self._weights_from, states), self._weights = self._weights, None
            for model, state in zip(self.models, states, strict=True):
                model.load_state_dict(state)

    def _evaluate_final_weights(self) -> None:
        self._owes_evaluation = False
        if self._evaluated_at != self._counters:
            self._load_update(self.task.ctx)
            self.task.call_hook(Hooks.on_final_weights, self.task.ctx)

    def _report(self, learner: Link, ctx: OnlineRLContext, size: int) -> None:
        collects = self.task.has_role(Role.COLLECTOR)
        if ctx.trajectories is None and collects:  # nothing for the learner to answer, so try again at once
            self._credit += 1
            if ctx.eval_output is None:
                return
        self._sent += 0 if ctx.trajectories is None else size
        self.send(
            learner,
            "report",
            trajectories=to_arrays(ctx.trajectories),
            size=size,
            episodes=ctx.finished_episodes,
            collect_kwargs=ctx.collect_kwargs,
            weights_from=self._weights_from,
            logged=self.task.logged,
            evaluation=ctx.eval_output,
            waits_for=None if collects else self.task.setup.next_evaluations() or [("train_iter", 0)],
        )

    def _take(self, update: dict[str, Any]) -> None:
        if "incarnation" in update:
            self.router.incarnation, self.task.run_path = update["incarnation"], update["run_path"]
        for change in update.get("env_changes", ()):
            if change.kind == "set" or change.number > self._env_changes:  # a resumed learner sends them all again
                self.task.envs.submit(change)
            self._env_changes = max(self._env_changes, change.number)
        self._credit += update["credit"]
        self._counters = update["counters"]
        if update["weights"] is not None:
            self._weights = self._counters["train_iter"], update["weights"]

    def _lose_learner(self, why: str) -> None:
        timeout = self.router.place.peer_timeout
        if why == "silent":
            self._give_up(f"The learner has been silent for {timeout:.0f} s, so it is gone")
        log.warning("The learner has gone without ending the job; it has %.0f s to return", timeout)
        self._learner, self._credit, self._deadline = None, 0, time.monotonic() + timeout

    def _may_go_on(self) -> bool:
        if self._deadline and time.monotonic() > self._deadline and not self.ending:
            self._give_up("The learner is gone, and has not returned")
        return self._credit > 0 or self.ending

    def _give_up(self, reason: str) -> NoReturn:
        self.router.report(job_over=True)  # a restart would not help
        raise RunError(reason)

    def _awaited(self) -> str:
        if self._learner:
            return "the learner's next weights"
        return " at ".join(["a learner", ", ".join(self.router.unreached)] if self.router.unreached else ["a learner"])
