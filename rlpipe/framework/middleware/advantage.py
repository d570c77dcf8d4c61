"""Advantage estimation."""

from rlpipe.config.schema import Config
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.middleware.replay import as_buffer
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.actor import Actor
from rlpipe.policy.actor_critic import HasValues, estimate_advantages
from rlpipe.policy.base import algorithm_name, policy_of
from rlpipe.policy.settings import RolloutSettings
from rlpipe.utils.errors import UsageError


class gae_estimator(Bundled):
    """Computes generalised advantage estimates (GAE), adding `advantage` and `value_target` to the trajectories.

    The trajectories then become `ctx.train_data`, or are pushed to `buffer_` if one is given.
    """

    reads = ("trajectories",)

    def __init__(self, cfg: Config, policy: Actor, buffer_: ReplayBuffer | None = None) -> None:
        self.policy = policy_of(policy)
        self.uses = Uses(cfg=cfg, policy=self.policy)
        name = algorithm_name(type(self.policy))
        if not isinstance(policy_of(policy), HasValues):
            raise UsageError(f"gae_estimator needs state values, which {name} lacks; use data_pusher")
        if not isinstance(self.policy.settings.collect, RolloutSettings):
            raise UsageError(
                f"gae_estimator needs gae_lambda; derive {name}'s Settings from rlpipe.policy.OnPolicySettings"
            )
        self._buffer = None if buffer_ is None else as_buffer(buffer_)
        if self._buffer is None:
            self.writes = ("train_data",)
        else:
            self.shared, self.writes = {"buffers": [self._buffer]}, (self._buffer.storage,)

    def __call__(self, ctx: OnlineRLContext) -> None:
        self.policy.reward_scale.observe(self.trajectories(ctx))
        ctx.trajectories = estimate_advantages(self.policy, self.trajectories(ctx), revalue=bool(ctx.policy_lag))
        if self._buffer is None:
            ctx.train_data = ctx.trajectories
        else:
            self._buffer.push(ctx.trajectories)
