"""Exploration schedules."""

from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled, Config
from rlpipe.framework.scheduler import Role
from rlpipe.policy.settings import EpsilonSettings


class eps_greedy_handler(Bundled):
    """Epsilon-greedy exploration: sets `ctx.collect_kwargs["eps"]` from the `policy.other.eps` schedule."""

    role = Role.COLLECTOR
    writes = ("collect_kwargs",)

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg)
        self._schedule = EpsilonSettings.parse(cfg.policy.get("other", {}).get("eps"), "policy.other.eps")

    def __call__(self, ctx: OnlineRLContext) -> None:
        ctx.collect_kwargs["eps"] = self._schedule.at(ctx.env_step)
