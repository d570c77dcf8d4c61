"""Periodic evaluation."""

import logging
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.config.opponents import read_opponents
from rlpipe.config.schema import Config
from rlpipe.envs.episode import Episode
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
from rlpipe.policy.constraints import excess_over
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.matches import play_matches, try_out
from rlpipe.policy.players import PolicyPlayer
from rlpipe.utils.numbers import readable
from rlpipe.utils.pacing import Every
from rlpipe.utils.seeding import seed_sequence

log = logging.getLogger(__name__)

_STANDARD_ERRORS = 3  # by which a mean must miss the stop value or a limit, for confirmation to end early
_LEAST_TO_JUDGE = 10  # episodes


class interaction_evaluator(Bundled):
    """Evaluates the greedy policy at the start, periodically and at the end of a run.

    It sets `ctx.eval_value` and `ctx.eval_output`, and ends the run once the mean return reaches `env.stop_value`.
    A result that reaches it may be luck, so it is replaced by that of fresh episodes. So is one whose cost is near
    a limit of `policy.constraints`, and a run is solved only within those limits.
    In a simulator that also collects, an evaluation waits until every env has finished a training episode.
    A game is evaluated by matches against `games.evaluate_against`.
    """

    role = Role.EVALUATOR
    writes = ("eval_value", "eval_output")

    def __init__(self, cfg: Config, policy: Actor, env: EnvManager) -> None:
        self.uses = Uses(cfg=cfg, policy=policy_of(policy), envs=env)
        self.cfg, self.policy, self.envs = cfg, policy_of(policy), configure_manager(env, cfg.env)
        pace = cfg.policy.eval.evaluator
        self._counter = self.policy.settings.clock.counter if pace.eval_every_steps else "train_iter"
        self._due = Every(pace.eval_every_steps or pace.eval_freq, last=-1)
        self._limits: dict[str, float] = self.policy.settings.get("constraints") or {}
        self._scored_at = -1
        self._closed_at: int | None = None

    def on_start(self, task: Task) -> None:
        check_envs(self.cfg.env, self.policy, self.envs)
        _ = self._matches

    def __call__(self, ctx: OnlineRLContext) -> None:
        # If evaluations always cut the first episodes short, training would never see their later states.
        must_wait = ctx.env_step > 0 and not self.envs.is_free(self.cfg.env.max_evaluator_steps)
        if not must_wait and self._due(getattr(ctx, self._counter)):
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
        episodes = self._episodes(
            self.cfg.env.n_evaluator_episode, seed_sequence(self.cfg.seed, "evaluate", train_iter)
        )
        if self._reaches_goal(episodes) or self._is_near_a_limit(episodes):
            episodes = self._confirm(train_iter) or episodes
        return Evaluation.of(episodes, self.policy.weights(), env_step, train_iter)

    def _confirm(self, train_iter: int) -> list[Episode]:
        """Play `confirm_episodes` fresh episodes, or fewer once they plainly miss the goal and no limit is near."""
        episodes: list[Episode] = []
        while (left := self.cfg.policy.eval.evaluator.confirm_episodes - len(episodes)) > 0:
            seeds = seed_sequence(self.cfg.seed, "confirm", train_iter, len(episodes))
            episodes += self._episodes(min(left, max(_LEAST_TO_JUDGE, self.envs.num_envs)), seeds)
            if not (self._reaches_goal(episodes, _STANDARD_ERRORS) or self._is_near_a_limit(episodes)):
                break
        return episodes

    def _reaches_goal(self, episodes: list[Episode], standard_errors: float = 0) -> bool:
        mean, error = _mean_and_error([each.score for each in episodes])
        return self.cfg.env.stop_value is not None and mean + standard_errors * error >= self.cfg.env.stop_value

    def _is_near_a_limit(self, episodes: list[Episode]) -> bool:
        """Whether these episodes cannot tell on which side of its limit a cost is."""
        for key, limit in self._limits.items():
            mean, error = _mean_and_error([each.info[key] for each in episodes])
            if abs(mean - limit) < _STANDARD_ERRORS * error:
                return True
        return False

    def _episodes(self, count: int, seeds: np.random.SeedSequence) -> list[Episode]:
        actor = self.policy.eval_mode
        play = self._matches or partial(play_episodes, actor)
        with actor.frozen():
            return play(self.envs, count, seeds, self.cfg.env.max_evaluator_steps)

    @cached_property
    def _matches(self) -> Callable[..., list[Episode]] | None:
        env = self.envs.description
        if not (against := self.cfg.games.evaluate_against or (["random"] if env.turn_based else [])):
            return None
        opponents = read_opponents(against, env, samples=False, trust=self.cfg.is_trusted)
        try_out(opponents, self.envs)
        return partial(play_matches, PolicyPlayer(self.policy, "policy", samples=False), opponents)

    def _stop_if_solved(self, result: Evaluation) -> None:
        goal = self.cfg.env.stop_value
        if goal is not None and result.mean_return >= goal and not excess_over(self._limits, result.info):
            task = current_task()
            when = f"{task.setup.clock.unit} {task.setup.clock.now(result):,}"
            score = f"{readable(result.mean_return)} over {len(result.returns)} episodes"
            log.info("The weights of %s reach the stop value, with %s", when, score)
            task.finish = task.solved = True


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values)) / math.sqrt(len(values))
