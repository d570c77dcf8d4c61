"""The algorithms, and the parts from which they are written. The bundled ones use nothing that is not public."""

from typing import TYPE_CHECKING

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.policy.action_values import (
    action_value,
    best_action,
    epsilon_greedy,
    inspect_values,
    mean_values,
    q_network_problem,
)
from rlpipe.policy.actor_critic import HasValues, actor_critic_outputs, estimate_advantages
from rlpipe.policy.base import Policy
from rlpipe.policy.batches import agreed, as_sequences, minibatches, replay_loss, valid_rows
from rlpipe.policy.protocols import actor_critic_problem, twin_critic_problem
from rlpipe.policy.settings import (
    ClippedLearnSettings,
    CollectSettings,
    DelayedLearnSettings,
    EpsilonSettings,
    LearnSettings,
    OfflineLearnSettings,
    OfflineSettings,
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
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:  # the algorithms import this package, as a user's do
    from rlpipe.policy.algorithms import (
        BCPolicy,
        CQLPolicy,
        DiscreteCQLPolicy,
        DQNPolicy,
        IMPALAPolicy,
        IPPOPolicy,
        IQLPolicy,
        MAPPOPolicy,
        PPGOffPolicy,
        PPOPolicy,
        SACPolicy,
        TD3BCPolicy,
        TD3Policy,
    )

__all__ = [
    "BCPolicy",
    "CQLPolicy",
    "ClippedLearnSettings",
    "CollectSettings",
    "DQNPolicy",
    "DelayedLearnSettings",
    "DiscreteCQLPolicy",
    "EpsilonSettings",
    "HasValues",
    "IMPALAPolicy",
    "IPPOPolicy",
    "IQLPolicy",
    "LearnSettings",
    "MAPPOPolicy",
    "Metrics",
    "OffPolicySettings",
    "OfflineLearnSettings",
    "OfflineSettings",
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
    "SoftLearnSettings",
    "TD3BCPolicy",
    "TD3Policy",
    "TargetNetwork",
    "Temperature",
    "TwinCriticLearnSettings",
    "UpdateStep",
    "action_value",
    "actor_critic_outputs",
    "actor_critic_problem",
    "agreed",
    "as_sequences",
    "best_action",
    "epsilon_greedy",
    "estimate_advantages",
    "inspect_values",
    "mean_values",
    "minibatches",
    "network_input",
    "q_network_problem",
    "replay_loss",
    "twin_critic_problem",
    "valid_rows",
]
__getattr__ = lazy_exports(__name__, {"rlpipe.policy.algorithms": [name for name in __all__ if name not in globals()]})
