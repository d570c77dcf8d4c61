"""Periodic evaluation."""

import logging
import math
from typing import Any

from rlpipe.envs.managers.base import EnvManager
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.middleware.collector import as_manager, check_fit
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.scheduler import Role
from rlpipe.policy.actor import Actor
from rlpipe.policy.base import policy_of
from rlpipe.policy.episodes import play
from rlpipe.utils.pacing import Every
from rlpipe.utils.seeding import seed_sequence

log = logging.getLogger(__name__)


class interaction_evaluator(Bundled):
    """Plays greedy episodes at the start and every `eval_freq` updates, and ends the run at `env.stop_value`."""

    role = Role.EVALUATOR
    writes = ("eval_value", "eval_output")

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager) -> None:
        super().__init__(cfg)
        self.policy, self.envs = policy_of(policy), as_manager(env)
        self._due = Every(cfg.policy.eval.evaluator.eval_freq, last=-1)

    @property
    def next_evaluation(self) -> float:
        """The `train_iter` before which an evaluator node needs no new weights."""
        period = self._due.period
        return (self._due.last // period + 1) * period if period else math.inf

    def on_start(self, task: Task) -> None:
        check_fit(self.cfg, self.policy, self.envs)

    def __call__(self, ctx: OnlineRLContext) -> None:
        if self._due(ctx.train_iter):
            self.evaluate(ctx)

    def evaluate(self, ctx: OnlineRLContext) -> None:
        """Evaluate now, unless `eval_freq` is 0."""
        if not self._due.period:
            return
        env = self.cfg.env
        seeds = seed_sequence(self.cfg.seed, "evaluate", ctx.train_iter)
        with self.policy.compute.undisturbed():
            episodes = play(self.policy.eval_mode, self.envs, env.n_evaluator_episode, seeds, env.max_evaluator_steps)
        returns, lengths = [each.score for each in episodes], [each.length for each in episodes]
        ctx.eval_output = Evaluation(returns, lengths, ctx.env_step, ctx.train_iter, self.policy.weights())
        ctx.eval_value = ctx.eval_output.mean_return
        if env.stop_value is not None and ctx.eval_value >= env.stop_value:
            log.info("Solved at env step %d: evaluation returned %.1f", ctx.env_step, ctx.eval_value)
            task = current_task()
            task.finish = task.session.solved = True

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._due.last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._due.last = state["last"]

    def close(self) -> None:
        self.envs.close()
