"""Periodic evaluation."""

import logging
import math
from typing import Any

from torch import Tensor

from rlpipe.config.schema import Config
from rlpipe.envs.factory import configure_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import policy_of
from rlpipe.policy.checks import check_envs
from rlpipe.policy.episodes import play_episodes
from rlpipe.utils.pacing import Every
from rlpipe.utils.seeding import seed_sequence

log = logging.getLogger(__name__)


class interaction_evaluator(Bundled):
    """Evaluates the greedy policy at the start, periodically and at the end of a run.

    It sets `ctx.eval_value` and `ctx.eval_output`, and ends the run once the mean return reaches `env.stop_value`.
    """

    role = Role.EVALUATOR
    writes = ("eval_value", "eval_output")

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager) -> None:
        self.uses = Uses(cfg=cfg, policy=policy_of(policy), envs=env)
        self.cfg, self.policy, self.envs = cfg, policy_of(policy), configure_manager(env, cfg.env)
        pace = cfg.policy.eval.evaluator
        self._counter = self.policy.settings.clock.counter if pace.eval_every_steps else "train_iter"
        self._due = Every(pace.eval_every_steps or pace.eval_freq, last=-1)
        self._scored_at = -1
        self._closed_at: int | None = None

    def on_start(self, task: Task) -> None:
        check_envs(self.cfg.env, self.policy, self.envs)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if self._due(getattr(ctx, self._counter)):
            self._scored_at = ctx.train_iter
            ctx.eval_output = self._play(ctx.env_step, ctx.train_iter)
            ctx.eval_value = ctx.eval_output.mean_return
            self._stop_if_solved(ctx.eval_output)

    def on_final_weights(self, ctx: OnlineRLContext) -> None:
        if not self._due.period or ctx.train_iter in (self._scored_at, self._closed_at):
            return
        self._closed_at = ctx.train_iter
        task, result = current_task(), self._play(ctx.env_step, ctx.train_iter)
        if task.finish:  # after `run(max_step=...)`, a script may mean to go on
            self._stop_if_solved(result)
        task.report_evaluation(result)

    def score_weights(self, weights: dict[str, Tensor], env_step: int, train_iter: int) -> Evaluation | None:
        """Score earlier weights on the present env, with the seeds that they had then."""
        if not self._due.period:
            return None
        present = self.policy.weights()
        try:
            self.policy.model.load_state_dict(weights)
            return self._play(env_step, train_iter)
        finally:
            self.policy.model.load_state_dict(present)

    def next_evaluation(self) -> tuple[str, float]:
        period = self._due.period
        return self._counter, (self._due.last // period + 1) * period if period else math.inf

    def state_dict(self) -> dict[str, Any]:
        return {
            "last": self._due.last,
            "closed_at": self._closed_at,
            "counter": self._counter,
            "scored_at": self._scored_at,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored_at, self._closed_at = state["scored_at"], state["closed_at"]
        self._due.last = state["last"] if state["counter"] == self._counter else -1

    def close(self) -> None:
        self.envs.close()

    def _play(self, env_step: int, train_iter: int) -> Evaluation:
        env, actor = self.cfg.env, self.policy.eval_mode
        seeds = seed_sequence(self.cfg.seed, "evaluate", train_iter)
        with actor.frozen():
            episodes = play_episodes(actor, self.envs, env.n_evaluator_episode, seeds, env.max_evaluator_steps)
        return Evaluation.of(episodes, self.policy.weights(), env_step, train_iter)

    def _stop_if_solved(self, result: Evaluation) -> None:
        if self.cfg.env.stop_value is not None and result.mean_return >= self.cfg.env.stop_value:
            task = current_task()
            when = f"{task.setup.clock.unit} {task.setup.clock.now(result):,}"
            log.info("The weights of %s reach the stop value, with %.1f", when, result.mean_return)
            task.finish = task.solved = True
