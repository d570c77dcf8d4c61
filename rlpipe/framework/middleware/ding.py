"""Middleware that exist under DI-engine's names, for its scripts."""

import json
import os
from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.middleware.exchange import ModelExchanger
from rlpipe.framework.middleware.learner import OffPolicyLearner, PolicyTrainer
from rlpipe.framework.middleware.replay import offpolicy_data_fetcher
from rlpipe.framework.middleware.rewards import RewardModel, reward_trainer
from rlpipe.framework.middleware.termination import termination_checker
from rlpipe.framework.runtime import Task, current_task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically

model_exchanger = ModelExchanger


def trainer(cfg: Config | None, policy: Policy[Any] | RewardModel, log_freq: int | None = None) -> Bundled:
    """Return a middleware that trains the policy on `ctx.train_data`, or for a reward model a `reward_trainer`."""
    if isinstance(policy, RewardModel) and not isinstance(policy, Policy):
        return reward_trainer(cfg, policy)
    middleware = PolicyTrainer(cfg, policy, log_freq)
    middleware.name = "trainer"
    return middleware


class ddp_termination_checker(termination_checker):
    """`termination_checker` under DI-engine's name for DDP. All ranks stop together anyway, so `rank` has no effect."""

    def __init__(self, max_env_step: float | None = None, max_train_iter: float | None = None, rank: int = 0) -> None:
        super().__init__(max_env_step, max_train_iter)


class nstep_reward_enhancer(Bundled):
    """Checks that the pipeline can give n-step returns, which rlpipe computes when it samples the replay buffer."""

    def __init__(self, cfg: Config) -> None:
        self.uses, self._cfg = Uses(cfg=cfg), cfg

    def on_start(self, task: Task) -> None:
        samplers = [*task.find(OffPolicyLearner), *task.find(offpolicy_data_fetcher)]
        if self._cfg.policy.get("nstep", 1) > 1 and not samplers:
            raise UsageError(
                "n-step returns come from the replay buffer; use OffPolicyLearner or offpolicy_data_fetcher, or remove "
                "nstep_reward_enhancer and call buffer.sample(size, nstep=..., gamma=...)"
            )

    def __call__(self, ctx: OnlineRLContext) -> None:
        """Do nothing: `on_start` has made the check."""


class final_ctx_saver(Bundled):
    """Writes the final counters and evaluation return to `name/result.json`.

    If `name` is the config's `exp_name`, the file goes in the run folder.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._folder = name
        self._scored: dict[str, Any] = {"last_eval_iter": None, "eval_value": None}
        self._has_written = False

    def __call__(self, ctx: OnlineRLContext) -> None:
        self._has_written = False

    def on_evaluation(self, result: Evaluation) -> None:
        if result.train_iter >= (self._scored["last_eval_iter"] or 0):
            self._scored = {"last_eval_iter": result.train_iter, "eval_value": result.mean_return}
            if self._has_written:  # the final weights are evaluated after `on_finish`
                self.on_finish(current_task().ctx)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        self._has_written = True
        if folder := current_task().output_dir(self._folder):
            result = {name: getattr(ctx, name) for name in ctx.counters} | self._scored
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / "result.json", json.dumps(result).encode())

    def state_dict(self) -> dict[str, Any]:
        return self._scored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state
