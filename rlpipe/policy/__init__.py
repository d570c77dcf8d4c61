"""The algorithms, and the parts from which they are written. The bundled ones use nothing that is not public."""

from typing import TYPE_CHECKING

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.policy.actor_critic import HasValues, actor_critic_outputs, estimate_advantages
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import agreed, as_sequences, minibatches, replay_loss, valid_rows
from rlpipe.policy.protocols import actor_critic_problem, twin_critic_problem
from rlpipe.policy.settings import (
    ClippedLearnSettings,
    CollectSettings,
    EpsilonSettings,
    LearnSettings,
    OffPolicySettings,
    OnPolicySettings,
    OtherSettings,
    PolicySettings,
    ReplayLearnSettings,
    ReplaySettings,
    RolloutSettings,
    TwinCriticLearnSettings,
)
from rlpipe.policy.target import TargetNetwork
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:  # the algorithms import this package, as a user's do
    from rlpipe.policy.algorithms import DQNPolicy, IMPALAPolicy, PPGOffPolicy, PPOPolicy, SACPolicy, TD3Policy

__all__ = [
    "ClippedLearnSettings",
    "CollectSettings",
    "DQNPolicy",
    "EpsilonSettings",
    "HasValues",
    "IMPALAPolicy",
    "LearnSettings",
    "Metrics",
    "OffPolicySettings",
    "OnPolicySettings",
    "OtherSettings",
    "PPGOffPolicy",
    "PPOPolicy",
    "Policy",
    "PolicySettings",
    "ReplayLearnSettings",
    "ReplaySettings",
    "RolloutSettings",
    "SACPolicy",
    "TD3Policy",
    "TargetNetwork",
    "TwinCriticLearnSettings",
    "UpdateStep",
    "actor_critic_outputs",
    "actor_critic_problem",
    "agreed",
    "as_sequences",
    "estimate_advantages",
    "minibatches",
    "network_input",
    "replay_loss",
    "twin_critic_problem",
    "valid_rows",
]
__getattr__ = lazy_exports(
    __name__,
    {"rlpipe.policy.algorithms": ["DQNPolicy", "IMPALAPolicy", "PPGOffPolicy", "PPOPolicy", "SACPolicy", "TD3Policy"]},
)
