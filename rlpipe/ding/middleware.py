"""DI-engine's middleware for n-step returns and a run's result."""

import json
import os
from pathlib import Path
from typing import Any

from rlpipe.framework.context import Evaluation, OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.middleware.learner import OffPolicyLearner
from rlpipe.framework.middleware.replay import offpolicy_data_fetcher
from rlpipe.framework.runtime import Task, current_task
from rlpipe.utils.errors import UsageError
from rlpipe.utils.files import write_atomically


class nstep_reward_enhancer(Bundled):
    """Checks that the pipeline can give n-step returns, which rlpipe computes when it samples the replay buffer."""

    def on_start(self, task: Task) -> None:
        samplers = [x for x in task.active() if isinstance(x.middleware, OffPolicyLearner | offpolicy_data_fetcher)]
        if self.cfg.policy.get("nstep", 1) > 1 and not samplers:
            raise UsageError(
                "n-step returns come from the replay buffer; use OffPolicyLearner or offpolicy_data_fetcher, or remove "
                "nstep_reward_enhancer and call buffer.sample(size, nstep=..., gamma=...)"
            )

    def __call__(self, ctx: OnlineRLContext) -> None:
        pass


class final_ctx_saver(Bundled):
    """Writes the final counters and evaluation return to `name/result.json`.

    If `name` is the config's `exp_name`, the file goes in the run folder.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        super().__init__(None)
        self._folder = Path(name)
        self._scored: dict[str, Any] = {"last_eval_iter": None, "eval_value": None}

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.save_if_best(ctx.eval_output)

    def save_if_best(self, result: Evaluation | None) -> None:
        """Record the newest evaluation. The session also calls this hook with the final one."""
        if result and result.train_iter >= (self._scored["last_eval_iter"] or 0):
            self._scored = {"last_eval_iter": result.train_iter, "eval_value": result.mean_return}
            if current_task().finish:
                self.on_finish(current_task().ctx)

    def on_finish(self, ctx: OnlineRLContext) -> None:
        session = current_task().session
        if session.writes_files:
            folder = (
                session.run.path if session.run and self._folder == Path(session.settings.exp_name) else self._folder
            )
            result = {name: getattr(ctx, name) for name in ctx.counters} | self._scored
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / "result.json", json.dumps(result).encode())

    def state_dict(self) -> dict[str, Any]:
        return self._scored

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state
