"""The learner's side of the exchange."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from rlpipe.envs.managers.views import IdleEnvs
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.exchange.agreement import build_of, describe_differences, shared_settings
from rlpipe.framework.middleware.exchange.ledger import Ledger
from rlpipe.framework.middleware.exchange.side import COUNTERS, Side
from rlpipe.framework.router.link import Link
from rlpipe.framework.runtime import Task
from rlpipe.framework.scheduler import SkipRest
from rlpipe.policy.actor_critic import HasValues
from rlpipe.utils.errors import UsageError

log = logging.getLogger(__name__)

_OFF_POLICY_WINDOW = 2  # batches that a collector may have under way: one being learned from, one ready
_WEIGHT_BYTES_PER_SECOND = 20e6  # to each off-policy collector; a large model goes out less often
_FAREWELL_SECONDS = 5.0


@dataclass
class _Member:
    link: Link
    roles: list[str]
    evaluates: bool
    done: bool = False
    sent: int = 0
    env_changes: int = 0
    """The number of the last change to the envs that it has been sent."""
    weights_due: float = 0.0
    waits_for: list[tuple[str, float]] | None = None
    """Counters, and their values at any of which a node that has nothing queued wants its next update."""


class Leader(Side):
    def __init__(self, task: Task, models: list[nn.Module]) -> None:
        super().__init__(task, models)
        self.ledger = Ledger()
        self._members: dict[Link, _Member] = {}
        self._batches: deque[tuple[int | None, _Member | None, dict[str, Any]]] = deque()
        self._evaluations: deque[Evaluation] = deque()
        self._on_policy = any(p.on_policy or isinstance(p, HasValues) for p in task.setup.policies)
        asked = (getattr(policy.settings.collect, "batches_ahead", 0) for policy in task.setup.policies)
        self._window = max(asked, default=0) or (1 if self._on_policy else _OFF_POLICY_WINDOW)
        self._collects_itself = task.has_role(Role.COLLECTOR)
        envs = None if self._collects_itself else task.setup.envs
        self._idle_envs = IdleEnvs(envs) if envs else None
        self._learned = self._over = False
        self._settings = shared_settings(task.setup)  # before a middleware changes any

    def iteration(self, ctx: OnlineRLContext) -> Iterator[None]:
        self.wait_until(lambda: self._batches or self._collects_itself or self.ending, self._awaited)
        if not (self._batches or self._collects_itself):
            raise SkipRest
        if self._evaluations:
            ctx.eval_output = self._evaluations.popleft()
            ctx.eval_value = ctx.eval_output.mean_return
        sender = self._consume(ctx) if self._batches else None
        yield
        self._learned = True
        for member in self._members.values():
            if member is sender or any(getattr(ctx, name) >= due for name, due in member.waits_for or ()):
                self._update(member)

    def finish(self) -> None:
        """End the job. After a signal the others are not told so, and wait for a learner that resumes."""
        if not self.task.stop_requested:
            self.router.report(job_over=True)
            if self._learned and not (self.task.solved or self.task.has_role(Role.EVALUATOR)):
                self._have_final_weights_evaluated()
            self._over = True
            for link in self.router.links:
                self.send(link, "finish")
            self._wait_up_to(_FAREWELL_SECONDS, lambda: not self._members, "the last reports")
        self.serve()
        while self._evaluations:
            self.task.report_evaluation(self._evaluations.popleft())

    def abort(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            for link in self.router.links:
                self.send(link, "finish", error=f"{type(error).__name__}: {error}")

    def state_dict(self) -> dict[str, Any]:
        batches = [(node_id, report) for node_id, _, report in self._batches]
        envs = self._idle_envs.state_dict() if self._idle_envs else None
        return {"ledger": self.ledger.state_dict(), "batches": batches, "evaluations": self._evaluations, "envs": envs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ledger.load_state_dict(state["ledger"])
        self._batches = deque((node_id, None, report) for node_id, report in state["batches"])
        self._evaluations = state["evaluations"]
        if self._idle_envs and state["envs"]:
            self._idle_envs.load_state_dict(state["envs"])

    def handle(self, link: Link, kind: str, message: dict[str, Any]) -> None:
        member = self._members.get(link)
        if kind == "joined":
            self.greet(link)
        elif kind == "hello":
            self._admit(link, message)
        elif kind == "refusal":
            raise UsageError(f"Node {link.node_id} refuses this one: {message['reason']}")
        elif member is None:
            return
        elif kind == "report":
            self._enqueue(member, message)
        elif kind == "finish":
            self.task.finish = True
            self.task.solved |= message["solved"]
        else:  # `done`, or the link's end
            self._count_sent(member, message.get("sent", member.sent))
            self.task.solved |= message.get("solved", False)
            member.done = kind == "done"
            del self._members[link]
            if not (self.ending or self._over):
                log.info("Node %d is gone (%s); the job goes on", link.node_id, "left" if kind == "done" else kind)

    def _admit(self, link: Link, hello: dict[str, Any]) -> None:
        if Role.LEARNER in hello["roles"]:
            # A running job outlives a stray second learner.
            if self.task.ctx.total_step == 0:
                raise UsageError(f"Node {link.node_id} is a learner too, but a job has one; give it another role")
            self.send(link, "refusal", reason="it is already the job's learner; give this node another role")
        elif reason := self._objection(hello):
            log.warning("Refusing node %d: %s", link.node_id, reason)
            self.send(link, "refusal", reason=reason)
        elif self._over:
            self.send(link, "finish")
        else:
            counts = self.ledger.nodes[link.node_id]
            if Role.EVALUATOR in hello["roles"]:
                self._warn_of_other_evaluators(link)
            member = self._members[link] = _Member(link, hello["roles"], hello["evaluates"])
            window = self._window if Role.COLLECTOR in member.roles else 1
            welcome = {"incarnation": counts["joins"], "run_path": self.task.run_path}
            self._update(member, credit=0 if self.task.finish else window, **welcome)
            counts["joins"] += 1
            log.info("Node %d has joined as %s", link.node_id, " and ".join(member.roles))

    def _objection(self, hello: dict[str, Any]) -> str | None:
        if self._collects_itself and Role.COLLECTOR in hello["roles"]:
            return "the learner collects for itself; take that role from it to use other collectors"
        for name, ours in build_of(self.task.setup, self.models).items():
            if (theirs := hello["build"].get(name, ours)) != ours:
                return f"{name} is {ours} on the learner, but {theirs} on the other; give both the same config"
        return describe_differences(self._settings, hello["settings"], self.task.setup.cfg.nodes_may_differ)

    def _warn_of_other_evaluators(self, link: Link) -> None:
        others = [each.link.node_id for each in self._members.values() if Role.EVALUATOR in each.roles]
        if self.task.has_role(Role.EVALUATOR):
            others.append(self.router.node_id)
        if others:
            log.warning(
                "Node %d is another evaluator, beside node %d. Their results share one curve, and the highest is saved "
                "as best; unless you mean that, give it another role",
                link.node_id,
                others[0],
            )

    def _have_final_weights_evaluated(self) -> None:
        if self.pipeline_evaluates:  # a short job can end before its evaluator has said hello
            self._wait_up_to(self.router.place.peer_timeout, self._knows_its_evaluators, "an evaluator to join")
        evaluators, seconds = self._evaluators(), self.task.setup.cfg.rank_timeout
        if self.pipeline_evaluates and not evaluators:
            log.warning("The final weights were not evaluated: the job has no evaluator")
        for member in evaluators:
            self._update(member, credit=0)
            self.send(member.link, "finish", evaluate=True)
            log.info("Waiting up to %g s for node %d to evaluate the final weights", seconds, member.link.node_id)
        self._wait_up_to(seconds, lambda: not any(each.link in self._members for each in evaluators), "that evaluation")
        for member in evaluators:
            if not (member.done or self.task.stop_requested):
                why = f"took more than {seconds:g} s (rank_timeout)" if member.link in self._members else "is gone"
                log.warning("The final weights were not evaluated: node %d %s", member.link.node_id, why)

    def _evaluators(self) -> list[_Member]:
        return [member for member in self._members.values() if member.evaluates]

    def _knows_its_evaluators(self) -> bool:
        return bool(self._evaluators()) or all(link in self._members for link in self.router.links)

    def _wait_up_to(self, seconds: float, done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: done() or self.task.stop_requested or time.monotonic() > deadline, lambda: what)

    def _enqueue(self, member: _Member, report: dict[str, Any]) -> None:
        if evaluation := report.pop("evaluation"):
            self._evaluations.append(evaluation)
        self.task.logged += report.pop("logged", ())
        if report["trajectories"] is None:
            member.waits_for = report["waits_for"]
            return
        self._count_sent(member, member.sent + report["size"])
        self.ledger.nodes[member.link.node_id]["received"] += report["size"]
        self._batches.append((member.link.node_id, member, report))

    def _count_sent(self, member: _Member, total: int) -> None:
        self.ledger.nodes[member.link.node_id]["sent"] += total - member.sent
        member.sent = total

    def _consume(self, ctx: OnlineRLContext) -> _Member | None:
        node_id, member, report = self._batches.popleft()
        self.ledger.nodes[node_id]["consumed"] += report["size"]
        ctx.trajectories, ctx.finished_episodes = report["trajectories"], report["episodes"]
        ctx.collect_kwargs = report["collect_kwargs"]
        ctx.policy_lag = ctx.train_iter - report["weights_from"]
        ctx.env_step += report["size"]
        ctx.env_episode += len(ctx.finished_episodes)
        return member

    def _update(self, member: _Member, credit: int = 1, **welcome: Any) -> None:
        weights = None
        if self._on_policy or Role.EVALUATOR in member.roles or time.monotonic() >= member.weights_due:
            weights = [model.state_dict() for model in self.models]
            size = sum(tensor.nbytes for state in weights for tensor in state.values())
            member.weights_due = time.monotonic() + size / _WEIGHT_BYTES_PER_SECOND
        member.waits_for = None
        counters = {name: getattr(self.task.ctx, name) for name in COUNTERS}
        more = dict(welcome)
        if self._idle_envs and Role.COLLECTOR in member.roles:
            changes = self._idle_envs.changes
            more["env_changes"], member.env_changes = changes.since(member.env_changes), changes.count
        self.send(member.link, "update", counters=counters, weights=weights, credit=credit, **more)

    def _awaited(self) -> str:
        collectors = [link.node_id for link, member in self._members.items() if Role.COLLECTOR in member.roles]
        return f"experience from nodes {', '.join(map(str, collectors))}" if collectors else "a collector to join"
