"""Gradient updates."""

import logging
from collections.abc import Mapping
from typing import Any, overload

import torch

from rlpipe.compute.update import Metrics
from rlpipe.config.schema import Config
from rlpipe.data.batch import Batch, leaves
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Seeded
from rlpipe.framework.middleware.imitation import critic_warmup
from rlpipe.framework.middleware.lagrange import lagrange_penalty
from rlpipe.framework.middleware.logger import format_metrics
from rlpipe.framework.middleware.replay import Buffers, offpolicy_data_fetcher
from rlpipe.framework.middleware.rewards import RewardModel, add_bonus, as_reward_model
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.actor_critic import HasValues
from rlpipe.policy.base import Policy, algorithm_name, policy_of
from rlpipe.policy.memory import transitions
from rlpipe.policy.settings import LearnSettings, PolicySettings
from rlpipe.policy.updates import finish_updates
from rlpipe.utils.distributed import sync_state
from rlpipe.utils.errors import RunError, UsageError
from rlpipe.utils.pacing import Every

log = logging.getLogger(__name__)


class PolicyTrainer(Seeded):
    """Trains the policy on `ctx.train_data`, unless that is None, and logs every `log_freq` updates."""

    reads: tuple[object, ...] = ("train_data",)
    writes = ("train_iter", "train_output")
    purpose = "learn"

    def __init__(self, cfg: Config | None, policy: Policy[Any], log_freq: int | None = None) -> None:
        if isinstance(log_freq, RewardModel):  # where DI-engine's OffPolicyLearner has it
            raise UsageError("Pass the reward model by keyword, as reward_model=")
        self.policy = policy_of(policy)
        self.uses = Uses(cfg=cfg, policy=self.policy)
        self._log_due = Every(log_freq)
        self._awaits_priorities = self.policy.settings.get("priority", False)
        self._needs_advantages = isinstance(self.policy, HasValues)

    def on_start(self, task: Task) -> None:
        settings, clock = self.policy.settings, task.setup.clock
        if (keys := _schedules(settings.learn)) and clock.budget is None:
            raise UsageError(f"policy.learn.{keys[0]} needs a step budget; set {clock.key}, or remove that schedule")
        _check_pipeline(settings, task)
        self.policy.hide_observations()
        sync_state(self.policy)  # ranks that start alike and average their gradients stay alike

    def __call__(self, ctx: OnlineRLContext) -> None:
        self._observe_rewards(ctx)
        with self.policy.learning():
            updates = self._learn(ctx)
        self._finish_iteration(ctx, updates)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        task = current_task()
        if ctx.train_iter == 0 and task.finish and not task.solved:
            log.warning(
                "The run ended after %d env steps with no update, so the weights are %s: %s",
                ctx.env_step,
                "still those of init_from" if self.policy.settings.init_from else "untrained",
                self._why_idle(ctx),
            )

    def _why_idle(self, ctx: OnlineRLContext) -> str:
        if fetchers := current_task().find(offpolicy_data_fetcher):
            return fetchers[0].why_idle(ctx)
        return "ctx.train_data was never set, or the policy's learn yielded nothing"

    def _observe_rewards(self, ctx: OnlineRLContext) -> None:
        """Update the reward scale, unless `gae_estimator` has done so."""
        if isinstance(ctx.trajectories, Batch) and "advantage" not in ctx.trajectories:
            self.policy.reward_scale.observe(ctx.trajectories)

    def _learn(self, ctx: OnlineRLContext, replay_batches: int = 0) -> list[Metrics]:
        if ctx.train_data is None:
            return []
        self._check_data(ctx.train_data)
        if replay_batches:
            updates = self.policy.train_on_each(ctx.train_data, replay_batches, self.rng)
        else:
            updates = self.policy.train_on(ctx.train_data, self.rng)
        if self._awaits_priorities and updates:
            self._awaits_priorities = False
            if "weight" in ctx.train_data and "td_error" not in ctx.train_data:
                raise UsageError(
                    f"policy.priority is set, but {type(self.policy).__name__}'s learn yields no td_error, so replay "
                    "would stay uniform; use replay_loss, and yield the metrics that it returns"
                )
        return updates

    def _check_data(self, data: Batch) -> None:
        name, views = algorithm_name(type(self.policy)), self.policy.views
        if not isinstance(data, Batch):
            raise UsageError(f"ctx.train_data must be a Batch, not {type(data).__name__}")
        if not all(isinstance(data.get(view), Batch) for view in views):
            raise UsageError(f"{name} learns from a dict of buffer views named {' and '.join(views)}; pass one")
        if self._needs_advantages and "advantage" not in (data[views[0]] if views else data):
            raise UsageError(f"{name} needs advantages, which its data lacks; add gae_estimator before the learner")

    def _finish_iteration(self, ctx: OnlineRLContext, updates: list[Metrics]) -> None:
        if updates:
            try:
                ctx.train_output = finish_updates(self.policy, updates)
            except FloatingPointError as error:
                raise RunError(
                    f"{error} in updates {ctx.train_iter + 1} to {ctx.train_iter + len(updates)}, at env step "
                    f"{ctx.env_step}. {_cause_of_nan(ctx)}. The saved weights are from before this."
                ) from None
            ctx.train_iter += len(updates)
            if self._log_due(ctx.train_iter):
                log.info("update %d  %s", ctx.train_iter, format_metrics(ctx.train_output))
        if isinstance(ctx.trajectories, Batch):
            self.policy.observe(ctx.trajectories)


class multistep_trainer(PolicyTrainer):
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


class OffPolicyLearner(PolicyTrainer):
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
        super().__init__(cfg, policy, log_freq)
        if reward_model is not None and self._needs_advantages:
            raise UsageError("Advantages are estimated before replay; add reward_estimator before gae_estimator")
        self._reward_model = None if reward_model is None else as_reward_model(reward_model)
        if getattr(reward_model, "replaces_reward", False) and (
            cfg.policy.get("nstep", 1) > 1 or cfg.policy.get("dataset")
        ):
            raise UsageError(
                f"{type(reward_model).__name__} replaces the reward of one step, and the scale of rewards follows it; "
                "set policy.nstep to 1, and remove policy.dataset"
            )
        name, views = algorithm_name(type(self.policy)), self.policy.views
        if self.policy.on_policy:
            raise UsageError(f"{name} does not learn from replay; use gae_estimator and multistep_trainer")
        self._fetcher = offpolicy_data_fetcher(cfg, buffer_)
        if set(self._fetcher.views) != set(views):
            needed = f"a dict of buffer views named {' and '.join(views)}" if views else "one buffer"
            raise UsageError(f"{name} learns from {needed}; pass that to OffPolicyLearner")
        self.shared = {**self._fetcher.shared}
        if reward_model is not None:
            self.shared["reward_model"] = reward_model

    @property
    def reads(self) -> tuple[object, ...]:  # type: ignore[override]
        return self._fetcher.reads

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        self._fetcher.on_start(task)
        self._clock = task.setup.clock

    def __call__(self, ctx: OnlineRLContext) -> None:
        self._observe_rewards(ctx)
        updates: list[Metrics] = []
        with self.policy.learning():
            for count in self._fetcher.fetch(ctx, self._batch_count(ctx), singly=self._reward_model is not None):
                if self._reward_model is not None and ctx.train_data is not None:
                    add_bonus(self._reward_model, ctx.train_data, transitions(ctx.train_data))
                updates += self._learn(ctx, count)
        if not updates and self._clock.counter == "train_iter":  # so the clock would stand still for ever
            raise RunError(f"The run cannot continue after update {ctx.train_iter}: {self._why_idle(ctx)}")
        self._finish_iteration(ctx, updates)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "fetcher": self._fetcher.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fetcher.load_state_dict(state["fetcher"])

    def _batch_count(self, ctx: OnlineRLContext) -> int:
        """If the clock counts updates, an iteration ends at a multiple of `update_per_collect`, or at the budget."""
        count: int = self.policy.settings.learn.get("update_per_collect", 1)
        if self._clock.counter != "train_iter":
            return count
        count -= ctx.train_iter % count
        return count if self._clock.budget is None else max(1, min(count, self._clock.budget - ctx.train_iter))

    def _why_idle(self, ctx: OnlineRLContext) -> str:
        return self._fetcher.why_idle(ctx)

    def _observe_rewards(self, ctx: OnlineRLContext) -> None:
        """The scale must include the bonus, or with sparse rewards the bonus would be far too large."""
        if self._reward_model is not None and self.policy.settings.reward_norm and isinstance(ctx.trajectories, Batch):
            steps = Batch(ctx.trajectories)
            add_bonus(self._reward_model, steps, steps.flatten())
            self.policy.reward_scale.observe(steps)
        else:
            super()._observe_rewards(ctx)


def _check_pipeline(settings: PolicySettings, task: Task) -> None:
    """A recipe adds the middleware that these keys need. A script may have left them out."""
    if not any("reward_model" in stage.shared for stage in task.stages):
        if settings.rnd_exploration.weight:
            raise UsageError(
                "policy.rnd_exploration.weight is set, but this pipeline has no reward model; "
                "add an RndRewardModel, or set the weight to 0"
            )
        if settings.reward_model:
            raise UsageError("policy.reward_model is set, but this pipeline has none; add a reward_trainer for it")
    if settings.get("constraints") and not task.find(lagrange_penalty):
        raise UsageError("policy.constraints is set, but nothing in this pipeline keeps them; add lagrange_penalty")
    if settings.learn.get("critic_warmup") and not task.find(critic_warmup):
        log.warning("policy.learn.critic_warmup has no effect in this pipeline; add the middleware critic_warmup")


def _schedules(learn: LearnSettings) -> list[str]:
    """The keys whose schedules depend on training progress, and so need a budget."""
    keys = [key for key, value in learn.items() if key.endswith("_schedule") and value not in ("constant", "kl")]
    if 0 < learn.lr_warmup < 1:
        keys.append("lr_warmup")
    return keys


def _cause_of_nan(ctx: OnlineRLContext) -> str:
    data = Batch(trajectories=ctx.trajectories or Batch(), train_data=ctx.train_data or Batch())
    for path, leaf in leaves(data):
        if not torch.as_tensor(leaf).isfinite().all():
            return f"ctx.{path} already held such a value; look at the middleware that writes it"
    return "Its data was finite; try a lower policy.learn.learning_rate, or smaller rewards and observations"
