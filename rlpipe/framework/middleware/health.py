"""Cheap checks during training. They only read what the run has produced, so they never change its results."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from rlpipe.config.remedies import remedy_for
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch, to_arrays
from rlpipe.envs.faults import bounds_problems, changed_rows
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy, policy_of
from rlpipe.run.verdict import Finding
from rlpipe.utils.distributed import get_rank, totals
from rlpipe.utils.errors import RunError
from rlpipe.utils.numbers import readable
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)

_PERIOD = 1000  # env steps plus updates between checks
_MARGIN, _STRIKES = 10, 3  # the run stops at values this many times their bound, in this many checks in a row
_FROZEN_STEPS, _FROZEN_ROWS = 100, 500  # steps of each env, and transitions in all, before observations count as frozen
_EPISODES_ALIKE = 20  # before their common length counts as a time limit
_STEPS_WITHOUT_REWARD = 20_000


class health_checker(Bundled):
    """Warns once of faults in the env or a lack of rewards, and stops a run whose critic has diverged.

    Put it after the collector. When it stops a run, `last` gets the newest weights whose values were plausible.
    """

    def __init__(self, cfg: Config, policy: Policy[Any]) -> None:
        self.cfg, self.policy = cfg, policy_of(policy)
        self.uses = Uses(cfg=cfg, policy=self.policy)
        self._due = Every(_PERIOD)
        self._has_dataset = bool(self.policy.settings.get("dataset"))
        self._open_questions = ["bounds", "frozen", "time limit"]
        if not self.policy.settings.get("expert"):
            self._open_questions.append("reward")
        self._still_steps = self._still_rows = self._episodes_alike = self._common_length = 0
        self._unread: list[Any] = []  # rewards, which are cheaper to read many at a time
        self._least_reward, self._most_reward = math.inf, -math.inf
        self._first_return: float | None = None
        self._value: float | None = None
        self._bound = 0.0
        self._excesses: list[float] = []
        self._good_weights: dict[str, Tensor] = {}
        self._good_counters: dict[str, int] = {}
        self._joined_late = False

    def on_open(self, ctx: OnlineRLContext, resumed: bool) -> None:
        if not self._good_counters:
            self._keep_weights(ctx)
            self._joined_late = resumed  # the run began without this middleware, so earlier rewards are unknown

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        if self._open_questions and isinstance(ctx.trajectories, Batch):
            self._look_at_env(ctx, ctx.trajectories)
        yield  # so that rewards are read after any shaping
        if isinstance(rollout := ctx.trajectories, Batch):
            self._unread.append(rollout.reward[rollout.valid] if "valid" in rollout else rollout.reward)
        is_due = self._due(ctx.env_step + ctx.train_iter)
        # Batches may have rewards that no rollout had: from a dataset, hindsight or a reward model.
        if self._has_dataset or (is_due and self.policy.settings.get("nstep") == 1):
            batch = ctx.train_data
            if isinstance(batch, Batch) and "reward" in batch and "valid" not in batch:
                self._unread.append(batch.reward)
        if is_due:
            self._read_rewards()
            self._check_rewards(ctx)
            self._check_critic(ctx)

    def on_snapshot(self, ctx: OnlineRLContext) -> None:
        self._read_rewards()

    def on_finish(self, ctx: OnlineRLContext) -> None:
        self._read_rewards()
        self._summarize()

    def _summarize(self, **more: Any) -> None:
        if self._least_reward <= self._most_reward and not self._joined_late:
            more |= {"least_reward": self._least_reward, "most_reward": self._most_reward, "value": self._value}
        self.summary_fields = {"health": more} if more else None

    def _settle(self, question: str, *problems: object) -> None:
        """Close one of the open questions, so that it is not checked again, and warn of any problems."""
        self._open_questions.remove(question)
        self._warn(*problems)

    def _warn(self, *problems: object) -> None:
        if get_rank() == 0:
            for problem in problems:
                log.warning("%s", problem)

    # The env

    def _look_at_env(self, ctx: OnlineRLContext, rollout: Batch) -> None:
        if "bounds" in self._open_questions:
            env = current_task().setup.description
            self._settle("bounds")
            if env and not env.multi_agent:
                self._warn(*bounds_problems(env, to_arrays(rollout.select("obs")[:_FROZEN_STEPS, :4].flatten()).obs))
        if "frozen" in self._open_questions:
            self._look_for_change(rollout)
        if "time limit" in self._open_questions and ctx.finished_episodes:
            self._look_at_endings(ctx, rollout)
        if "reward" in self._open_questions:
            for episode in ctx.finished_episodes:
                if self._first_return not in (None, episode.score):
                    self._settle("reward")
                    break
                self._first_return = episode.score

    def _look_for_change(self, rollout: Batch) -> None:
        steps = rollout.select("obs", "next_obs", "terminated", "truncated", "valid")
        env = current_task().setup.description
        # The global state has a row for each env, and actors do not see it.
        if env and env.multi_agent and not env.turn_based:
            for name in ("obs", "next_obs"):
                steps[name] = Batch({key: part for key, part in steps[name].items() if key != "state"})
        for step in range(len(steps)):
            rows = to_arrays(steps[step])
            going_on = ~(rows.terminated | rows.truncated) & rows.get("valid", True)
            is_bandit = not self._still_rows and self._still_steps >= _FROZEN_STEPS
            if is_bandit or changed_rows(rows.obs, rows.next_obs)[going_on].any():
                self._settle("frozen")
                return
            self._still_steps += 1
            self._still_rows += int(going_on.sum())
            if self._still_steps >= _FROZEN_STEPS and self._still_rows >= _FROZEN_ROWS:
                evidence = f"No observation changed within an episode, in the first {self._still_rows:,} steps."
                remedy = remedy_for("uninformative_observations", self.cfg)
                self._settle("frozen", Finding("uninformative_observations", evidence, remedy))
                return

    def _look_at_endings(self, ctx: OnlineRLContext, rollout: Batch) -> None:
        lengths = {episode.length for episode in ctx.finished_episodes}
        self._common_length = self._common_length or min(lengths)
        self._episodes_alike += len(ctx.finished_episodes)
        if lengths != {self._common_length} or lengths == {1} or rollout.truncated.any():
            self._settle("time limit")
        elif self._episodes_alike >= _EPISODES_ALIKE:
            self._settle("time limit")
            if get_rank() == 0:  # not a warning, since it is right if the observation shows the time
                log.info(
                    "The first episodes all terminated after exactly %d steps. If that is a time limit which the "
                    "observation does not show, return it as truncated",
                    self._common_length,
                )

    # The rewards and the critic

    def _read_rewards(self) -> None:
        unread, self._unread = self._unread, []
        if unread and len(rewards := np.concatenate([to_arrays(each) for each in unread], axis=None)):
            self._least_reward = min(self._least_reward, float(rewards.min()))
            self._most_reward = max(self._most_reward, float(rewards.max()))

    def _check_rewards(self, ctx: OnlineRLContext) -> None:
        is_open = "reward" in self._open_questions
        has_varied = _on_any_rank(not is_open or self._joined_late or self._least_reward < self._most_reward)
        if not is_open:
            return
        if has_varied:
            self._settle("reward")
        elif ctx.env_step >= _STEPS_WITHOUT_REWARD and self._first_return is not None:
            evidence = f"Every reward so far, in {ctx.env_step:,} steps, was {readable(self._most_reward)}."
            self._settle("reward", Finding("no_reward", evidence, remedy_for("no_reward", self.cfg)))

    def _check_critic(self, ctx: OnlineRLContext) -> None:
        """Values are in the critic's units here. Every DDP rank comes to the same decision."""
        value, unit = _mean_value(ctx), self.policy.reward_scale.critic_unit or 1.0
        if value is None:
            return
        if self._value is None and (self._joined_late or self.policy.settings.init_from):
            self._bound = abs(value)  # it was learned from rewards that were not seen here
        self._value = value * unit
        self._bound = max(self._bound, self._value_bound(ctx, unit))
        if not _on_any_rank(abs(value) > self._bound):
            self._keep_weights(ctx)
        is_far = self._largest_reward > 0 and abs(value) > _MARGIN * self._bound
        self._excesses = [*self._excesses[1 - _STRIKES :], abs(value)] if is_far else []
        # Values that start far off, as with unscaled observations, and are shrinking have not diverged.
        if _on_any_rank(len(self._excesses) == _STRIKES and self._excesses[0] < self._excesses[-1]):
            self._stop(ctx, unit)

    @property
    def _largest_reward(self) -> float:
        return max(-self._least_reward, self._most_reward, 0)

    def _value_bound(self, ctx: OnlineRLContext, unit: float) -> float:
        """The largest reward, with any bonuses, at every step. It is at least 1, the size of a new network's output."""
        settings, metrics = self.policy.settings, ctx.train_output or {}
        entropy_bonus = abs(metrics.get("alpha", 0) * metrics.get("entropy", 0))
        reward = (self._largest_reward + 10 * settings.rnd_exploration.weight) / unit + entropy_bonus
        horizon = 1 / (1 - settings.gamma) if settings.gamma < 1 else ctx.env_step + ctx.train_iter
        return max(1.0, float(reward * horizon))

    def _keep_weights(self, ctx: OnlineRLContext) -> None:
        self._good_counters = {"env_step": ctx.env_step, "train_iter": ctx.train_iter}
        if get_rank() == 0:
            self._good_weights = self.policy.weights()

    def _stop(self, ctx: OnlineRLContext, unit: float) -> None:
        task = current_task()
        clock = task.setup.clock
        good = OnlineRLContext(env_step=self._good_counters["env_step"], train_iter=self._good_counters["train_iter"])
        allowed = self._value_bound(ctx, unit) * unit
        finding = Finding(
            "diverged",
            f"The critic's mean value reached {readable(self._value or 0)} at {clock.unit} {clock.now(ctx):,}, but "
            f"rewards of up to {readable(self._largest_reward)} in size allow at most {readable(allowed)}.",
            remedy_for("diverged", self.cfg),
        )
        self._summarize(stopped_by=asdict(finding))
        if get_rank() == 0:
            self.policy.model.load_state_dict(self._good_weights)
            task.checkpoints(self.policy).save("last", good)
        totals(0)  # torchrun ends the job when one rank fails, so the others wait until rank 0 has saved
        raise RunError(
            f"The run has diverged. {finding.evidence} The checkpoint last now holds the weights of {clock.unit} "
            f"{clock.now(good):,}, from before this. An unchanged resume would diverge again. {finding.remedy}"
        )


def _on_any_rank(condition: bool) -> bool:
    return bool(totals(condition)[0])


def _mean_value(ctx: OnlineRLContext) -> float | None:
    if ctx.train_output and "q_value" in ctx.train_output:
        return float(ctx.train_output["q_value"])
    if isinstance(ctx.trajectories, Batch) and "value_target" in ctx.trajectories and "value" in ctx.trajectories:
        return float(ctx.trajectories.value.mean())
    return None
