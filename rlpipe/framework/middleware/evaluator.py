"""Periodic evaluation."""

import logging
import math
from typing import Any

from torch import Tensor

from rlpipe.envs.episode import mean_info
from rlpipe.envs.factory import configure_manager
from rlpipe.envs.managers.base import EnvManager
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.scheduler import Role
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import policy_of
from rlpipe.policy.checks import check_envs
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.settings import EvaluatorSettings
from rlpipe.run.clock import UNITS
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
        super().__init__(cfg)
        self.policy, self.envs = policy_of(policy), configure_manager(env, cfg.env)
        self.counter, period = EvaluatorSettings.parse(cfg.policy.eval.evaluator).pace
        self.counter = "train_iter" if self.policy.is_offline else self.counter
        self._due, self._scored_at = Every(period, last=-1), -1
        self._closed_at: int | None = None

    @property
    def next_evaluation(self) -> float:
        """The value of `counter` before which an evaluator node needs no new weights."""
        period = self._due.period
        return (self._due.last // period + 1) * period if period else math.inf

    def on_start(self, task: Task) -> None:
        check_envs(self.cfg.env, self.policy, self.envs)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if self._due(getattr(ctx, self.counter)):
            self._scored_at = ctx.train_iter
            self.evaluate(ctx)

    def closing_evaluation(self, ctx: OnlineRLContext) -> Evaluation | None:
        """Evaluate the final weights, unless they have been evaluated already."""
        if not self._due.period or ctx.train_iter in (self._scored_at, self._closed_at):
            return None
        self._closed_at = ctx.train_iter
        result = self._play(ctx.env_step, ctx.train_iter)
        if current_task().finish:  # after `run(max_step=...)`, a script may mean to go on
            self._stop_if_solved(result)
        return result

    def evaluate(self, ctx: OnlineRLContext) -> None:
        """Play the episodes now, and put the result in `ctx`."""
        if self._due.period:
            ctx.eval_output = self._play(ctx.env_step, ctx.train_iter)
            ctx.eval_value = ctx.eval_output.mean_return
            self._stop_if_solved(ctx.eval_output)

    def evaluate_again(self, weights: dict[str, Tensor], env_step: int, train_iter: int) -> Evaluation | None:
        """Score earlier weights on the present env, with the seeds that they had then."""
        if not self._due.period:
            return None
        present = self.policy.weights()
        try:
            self.policy.model.load_state_dict(weights)
            return self._play(env_step, train_iter)
        finally:
            self.policy.model.load_state_dict(present)

    def _play(self, env_step: int, train_iter: int) -> Evaluation:
        env, seeds = self.cfg.env, seed_sequence(self.cfg.seed, "evaluate", train_iter)
        with self.policy.compute_backend.undisturbed():
            episodes = play_episodes(
                self.policy.eval_mode, self.envs, env.n_evaluator_episode, seeds, env.max_evaluator_steps
            )
        returns, lengths = [each.score for each in episodes], [each.length for each in episodes]
        return Evaluation(returns, lengths, env_step, train_iter, self.policy.weights(), mean_info(episodes))

    def _stop_if_solved(self, result: Evaluation) -> None:
        if self.cfg.env.stop_value is not None and result.mean_return >= self.cfg.env.stop_value:
            task = current_task()
            unit, count = UNITS[task.session.clock].removesuffix("s"), getattr(result, task.session.clock)
            log.info("The weights of %s %s reach the stop value, with %.1f", unit, f"{count:,}", result.mean_return)
            task.finish = task.session.solved = True

    def state_dict(self) -> dict[str, Any]:
        return {
            "last": self._due.last,
            "closed_at": self._closed_at,
            "counter": self.counter,
            "scored_at": self._scored_at,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored_at, self._closed_at = state["scored_at"], state["closed_at"]
        self._due.last = state["last"] if state["counter"] == self.counter else -1

    def close(self) -> None:
        self.envs.close()
