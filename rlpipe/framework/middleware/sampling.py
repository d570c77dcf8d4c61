"""Middleware that change how a replay buffer is sampled. Each sets the buffer up when the run starts."""

from typing import Any

from rlpipe.config.schema import Config
from rlpipe.data.buffer.priority import PriorityReplay
from rlpipe.data.buffer.replay import ReplayBuffer
from rlpipe.framework.context import OnlineRLContext
from rlpipe.framework.middleware.base import Bundled
from rlpipe.framework.runtime import Task
from rlpipe.framework.session.setup import Uses
from rlpipe.policy.base import Policy
from rlpipe.policy.hindsight import HindsightReplay
from rlpipe.utils.errors import UsageError


class _SamplingRule(Bundled):
    def __init__(self, cfg: Config, buffer_: ReplayBuffer) -> None:
        self.uses = Uses(cfg=cfg)
        self._cfg, self._buffer = cfg, buffer_

    def __call__(self, ctx: OnlineRLContext) -> None:
        """Do nothing: the buffer applies the rule whenever it is sampled."""


class priority_sampler(_SamplingRule):
    """Prioritised experience replay: gives the buffer a `PriorityReplay` with the config's settings, if it has none."""

    def on_start(self, task: Task) -> None:
        if not self._buffer.uses(PriorityReplay):
            settings = self._cfg.policy["other"].replay_buffer
            self._buffer.use(PriorityReplay(self._buffer, settings.alpha, settings.beta, settings.anneal_step))


class hindsight_relabeler(_SamplingRule):
    """Hindsight experience replay: gives the buffer a `HindsightReplay` for the config's env, if it has none."""

    def on_start(self, task: Task) -> None:
        if not self._buffer.uses(HindsightReplay):
            settings = self._cfg.policy["other"].hindsight
            self._buffer.use(HindsightReplay.for_env(self._buffer, self._cfg.env, **settings))


class sequence_sampler(_SamplingRule):
    """Has the buffer give sequences of `policy.learn.sequence_length` steps, for a recurrent policy."""

    def on_start(self, task: Task) -> None:
        if self._cfg.policy.get("her"):
            raise UsageError("policy.her relabels single steps, so it does not work with policy.model.rnn; remove one")
        learn = self._cfg.policy.learn
        self._buffer.sample_sequences(learn["sequence_length"], learn["burn_in"])


def sampling_rules(cfg: Config, policy: Policy[Any] | None, buffer_: ReplayBuffer) -> list[_SamplingRule]:
    """The middleware that a recurrent policy, `policy.priority` and `policy.her` ask for."""
    rules: list[_SamplingRule] = [sequence_sampler(cfg, buffer_)] if policy and policy.learns_from_sequences else []
    kinds = {"priority": priority_sampler, "her": hindsight_relabeler}
    return rules + [kind(cfg, buffer_) for key, kind in kinds.items() if cfg.policy.get(key)]
