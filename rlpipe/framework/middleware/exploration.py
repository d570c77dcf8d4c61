"""Exploration schedules."""

from rlpipe.config.schema import Config
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.hooks import Role
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.settings import EpsilonSettings


class eps_greedy_handler(Bundled):
    """Epsilon-greedy exploration: sets `ctx.collect_kwargs["eps"]` from the `policy.other.eps` schedule."""

    role = Role.COLLECTOR
    writes = ("collect_kwargs",)

    def __init__(self, cfg: Config) -> None:
        self.uses = Uses(cfg=cfg)
        self._schedule = EpsilonSettings.parse(cfg.policy.get("other", {}).get("eps"), "policy.other.eps")

    def __call__(self, ctx: OnlineRLContext) -> None:
        ctx.collect_kwargs["eps"] = self._schedule.at(ctx.env_step)
