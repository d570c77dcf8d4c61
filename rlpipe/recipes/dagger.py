"""The loop of DAgger: the learner acts, and learns what the expert would have done."""

from typing import Any

from rlpipe.config.schema import Config
from rlpipe.framework import middleware as mw
from rlpipe.framework.hooks import Middleware
from rlpipe.policy.base import Policy
from rlpipe.recipes.off_policy import off_policy


def dagger(cfg: Config, policy: Policy[Any]) -> list[Middleware]:
    """`off_policy`, with each action replaced by that of `policy.expert` before it is pushed."""
    steps = off_policy(cfg, policy)
    place = next(index for index, each in enumerate(steps) if isinstance(each, mw.data_pusher))
    return [*steps[:place], mw.expert_labeler(cfg), *steps[place:]]
