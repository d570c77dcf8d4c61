"""Gradient updates."""

import logging
import math
from collections.abc import Mapping
from typing import Any, overload

import torch

from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch, leaves
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Config, Random
from rlpipe.framework.middleware.replay import Buffers, offpolicy_data_fetcher
from rlpipe.framework.middleware.rewards import RewardModel, add_bonus, as_reward_model, train_reward_model
from rlpipe.framework.runtime import Task, current_task
from rlpipe.policy.actor_critic import HasValues
from rlpipe.policy.base import Policy, label, policy_of
from rlpipe.policy.settings import LearnSettings
from rlpipe.utils.distributed import copy_from_rank_zero, from_rank_zero, get_world_size
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)


class trainer(Random):
    """Trains the policy on `ctx.train_data`, unless that is None, and logs every `log_freq` updates.

    Given a reward model in place of a policy, it trains that on `ctx.trajectories`.
    """

    reads: tuple[object, ...] = ("train_data",)
    writes: tuple[object, ...] = ("train_iter", "train_output")
    purpose = "learn"

    def __init__(self, cfg: Config | None, policy: Policy[Any] | RewardModel, log_freq: int | None = None) -> None:
        super().__init__(cfg)
        if isinstance(log_freq, RewardModel):  # where DI-engine's OffPolicyLearner has it
            raise UsageError("Pass the reward model by keyword, as reward_model=")
        self._learns_rewards = isinstance(policy, RewardModel) and not isinstance(policy, Policy)
        if self._learns_rewards:
            self.reward_model, self.reads, self.writes = as_reward_model(policy), ("trajectories",), ()
            self.name, self.purpose = "reward_trainer", "learn rewards"
            return
        self.policy = policy_of(policy)
        self._log_due = Every(log_freq)
        self._awaits_priorities = getattr(self.policy.settings, "priority", False)
        self._needs_advantages = isinstance(self.policy, HasValues)

    def on_start(self, task: Task) -> None:
        learner = self.reward_model if self._learns_rewards else self.policy
        keys = _follow_the_budget(learner.settings.learn) if isinstance(learner, Policy) else []
        if keys and task.session.budget is None:
            budget = "policy.max_updates" if self.policy.is_offline else "max_env_step"
            raise UsageError(f"policy.learn.{keys[0]} needs a step budget; set {budget}, or remove that schedule")
        has_rewards = any(hasattr(stage.middleware, "reward_model") for stage in task.active())
        if isinstance(learner, Policy) and learner.settings.rnd_exploration.weight and not has_rewards:
            log.warning("RND is configured, but this pipeline has no reward model; add an RndRewardModel")
        if get_world_size() > 1:  # ranks that start alike and average their gradients stay alike
            learner.load_state_dict(from_rank_zero(learner.state_dict()))

    def on_finish(self, ctx: OnlineRLContext) -> None:
        task = current_task()
        if ctx.train_iter == 0 and task.finish and not (task.session.solved or self._learns_rewards):
            log.warning(
                "The run ended after %d env steps with no update, so the weights are untrained: %s",
                ctx.env_step,
                self._why_idle(ctx),
            )

    def _why_idle(self, ctx: OnlineRLContext) -> str:
        for fetcher in current_task().find(offpolicy_data_fetcher):
            return fetcher.why_idle(ctx)
        return "ctx.train_data was never set, or the policy's learn yielded nothing"

    def __call__(self, ctx: OnlineRLContext) -> None:
        if self._learns_rewards:
            train_reward_model(self.reward_model, self.trajectories(ctx), self.rng)
            return
        self._note_rewards(ctx)
        with self.policy.learning():
            updates = self._learn(ctx)
        self._conclude(ctx, updates)

    def _note_rewards(self, ctx: OnlineRLContext) -> None:
        if isinstance(ctx.trajectories, Batch) and "advantage" not in ctx.trajectories:  # or gae_estimator has
            self.policy.reward_scale.observe(ctx.trajectories)

    def _learn(self, ctx: OnlineRLContext) -> list[Metrics]:
        if ctx.train_data is None:
            return []
        self._check_data(ctx.train_data)
        updates = self.policy.train_on(ctx.train_data, self.rng, current_task().session.remaining)
        if self._awaits_priorities and updates:
            self._awaits_priorities = False
            if "weight" in ctx.train_data and "td_error" not in ctx.train_data:
                log.warning(
                    "policy.priority is set, but %s's learn yields no td_error, so replay stays uniform; "
                    "use replay_loss, and yield the metrics that it returns",
                    type(self.policy).__name__,
                )
        return updates

    def _check_data(self, data: Batch) -> None:
        name, views = label(type(self.policy)), self.policy.views
        if not isinstance(data, Batch):
            raise UsageError(f"ctx.train_data must be a Batch, not {type(data).__name__}")
        if not all(isinstance(data.get(view), Batch) for view in views):
            raise UsageError(f"{name} learns from a dict of buffer views named {' and '.join(views)}; pass one")
        if self._needs_advantages and "advantage" not in (data[views[0]] if views else data):
            raise UsageError(f"{name} needs advantages, which its data lacks; add gae_estimator before the learner")

    def _conclude(self, ctx: OnlineRLContext, updates: list[Metrics]) -> None:
        if updates:
            ctx.train_output = _means(updates)
            self._check_finite(ctx, ctx.train_output, len(updates))
            ctx.train_output |= self.policy.compute_backend.schedule.metrics(self.policy.settings.learn)
            ctx.train_iter += len(updates)
            copy_from_rank_zero(self.policy.model.buffers())  # batch norm's statistics follow each rank's own data
            if self._log_due(ctx.train_iter):
                log.info("update %d  %s", ctx.train_iter, format_metrics(ctx.train_output))
        if isinstance(ctx.trajectories, Batch):
            self.policy.observe(ctx.trajectories)

    def _check_finite(self, ctx: OnlineRLContext, means: dict[str, float], count: int) -> None:
        broken = [name for name, mean in means.items() if not math.isfinite(mean)]
        if not broken and self.policy.compute_backend.is_finite():
            return
        data = Batch(trajectories=ctx.trajectories or Batch(), train_data=ctx.train_data or Batch())
        sources = [f"ctx.{path}" for path, leaf in leaves(data) if not torch.as_tensor(leaf).isfinite().all()]
        cause = (
            f"{sources[0]} already held such a value; look at the middleware that writes it"
            if sources
            else "Its data was finite; try a lower policy.learn.learning_rate, or smaller rewards and observations"
        )
        raise RunError(
            f"{label(type(self.policy))}'s {', '.join(broken) or 'weights'} became NaN or infinite in updates "
            f"{ctx.train_iter + 1} to {ctx.train_iter + count}, at env step {ctx.env_step}. {cause}. "
            "The saved weights are from before this."
        )


class multistep_trainer(trainer):
    """Trains an on-policy algorithm, such as PPO, for its epochs of minibatches on the rollout in `ctx.train_data`.

    It takes `(policy.learn_mode, log_freq=...)`, or the config first as `trainer` does.
    """

    @overload
    def __init__(self, policy: Policy[Any], log_freq: int | None = None) -> None: ...
    @overload
    def __init__(self, cfg: Config, policy: Policy[Any], log_freq: int | None = None) -> None: ...
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "cfg" not in kwargs and not (args and isinstance(args[0], Mapping)):
            args = (None, *args)
        super().__init__(*args, **kwargs)


class OffPolicyLearner(trainer):
    """Trains an off-policy algorithm on `policy.learn.update_per_collect` replay batches in each iteration.

    `buffer_` is a replay buffer or a dict of views. A `reward_model`'s intrinsic reward is added to each sampled
    batch, so that the buffer holds no stale ones.
    """

    def __init__(
        self,
        cfg: Config,
        policy: Policy[Any],
        buffer_: Buffers,
        log_freq: int | None = None,
        *,
        reward_model: RewardModel | None = None,
    ) -> None:
        super().__init__(cfg, policy_of(policy), log_freq)
        self._adds_bonus = reward_model is not None
        if reward_model is not None:
            if isinstance(self.policy, HasValues):
                raise UsageError("Advantages are estimated before replay; add reward_estimator before gae_estimator")
            self.reward_model = as_reward_model(reward_model)
        name, views = label(type(self.policy)), self.policy.views
        if self.policy.on_policy:
            raise UsageError(f"{name} does not learn from replay; use gae_estimator and multistep_trainer")
        self._fetch = offpolicy_data_fetcher(cfg, buffer_)
        self.buffers = self._fetch.buffers
        if set(self._fetch.views) != set(views):
            needed = f"a dict of buffer views named {' and '.join(views)}" if views else "one buffer"
            raise UsageError(f"{name} learns from {needed}; pass that to OffPolicyLearner")

    @property
    def reads(self) -> tuple[object, ...]:  # type: ignore[override]
        return self._fetch.reads

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        self._fetch.on_start(task)

    def _why_idle(self, ctx: OnlineRLContext) -> str:
        return self._fetch.why_idle(ctx)

    def _note_rewards(self, ctx: OnlineRLContext) -> None:
        """The scale must include the bonus, or with sparse rewards every bonus would be clipped."""
        if self._adds_bonus and self.policy.settings.reward_norm and isinstance(ctx.trajectories, Batch):
            add_bonus(self.reward_model, steps := Batch(ctx.trajectories), steps.flatten())
            self.policy.reward_scale.observe(steps)
        else:
            super()._note_rewards(ctx)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fetcher": self._fetch.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fetch.load_state_dict(state["fetcher"])

    def __call__(self, ctx: OnlineRLContext) -> None:
        self._note_rewards(ctx)
        updates: list[Metrics] = []
        with self.policy.learning():
            for batch in self._fetch.fetch(ctx, self._count(ctx)):
                if self._adds_bonus:
                    add_bonus(self.reward_model, batch, batch)
                updates += self._learn(ctx)
        if not updates and current_task().session.clock == "train_iter":
            raise RunError(f"The run cannot continue after update {ctx.train_iter}: {self._why_idle(ctx)}")
        self._conclude(ctx, updates)

    def _count(self, ctx: OnlineRLContext) -> int:
        """Offline, an iteration ends at a multiple of `update_per_collect`, or at the budget."""
        count: int = getattr(self.policy.settings.learn, "update_per_collect", 1)
        if (session := current_task().session).clock == "train_iter":
            count -= ctx.train_iter % count
            return count if session.budget is None else max(1, min(count, session.budget - ctx.train_iter))
        return count


def format_metrics(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _follow_the_budget(learn: LearnSettings) -> list[str]:
    """The keys whose schedules depend on training progress, and so need a budget."""
    keys = [key for key, value in learn.items() if key.endswith("_schedule") and value not in ("constant", "kl")]
    return keys + ["lr_warmup"] * (0 < learn.lr_warmup < 1)


def _means(updates: list[Metrics]) -> dict[str, float]:
    """The mean of each metric, in one transfer from the device."""
    tensors = [value for metrics in updates for value in metrics.values()]
    on_gpu = tensors and all(getattr(each, "is_cuda", False) for each in tensors)
    values = iter(torch.stack(tensors).tolist() if on_gpu else tensors)
    series: dict[str, list[float]] = {}
    for metrics in updates:
        for name in metrics:
            try:
                series.setdefault(name, []).append(float(next(values)))
            except (TypeError, ValueError, RuntimeError) as error:
                raise UsageError(f"The metric {name} should be one number, such as a mean ({error})") from None
    return {name: sum(each) / len(each) for name, each in series.items()}
