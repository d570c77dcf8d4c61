"""The algorithms, and the parts from which they are written. The bundled ones use nothing that is not public."""

from typing import TYPE_CHECKING

from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.policy.action_values import (
    action_value,
    best_action,
    epsilon_greedy,
    inspect_values,
    mean_values,
    q_network_problem,
)
from rlpipe.policy.actor import Actor
from rlpipe.policy.actor_critic import HasValues, actor_critic_outputs, estimate_advantages
from rlpipe.policy.base import Policy, policy_of
from rlpipe.policy.batches import agreed, as_sequences, minibatches, replay_loss, valid_rows
from rlpipe.policy.checks import check_actions, check_envs
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.protocols import actor_critic_problem, ensemble_problem, twin_critic_problem
from rlpipe.policy.settings import (
    ClippedLearnSettings,
    CollectSettings,
    DelayedLearnSettings,
    EpsilonGreedySettings,
    EpsilonSettings,
    LearnSettings,
    NoisyCollectSettings,
    OfflineLearnSettings,
    OfflineSettings,
    OffPolicySettings,
    OnPolicySettings,
    OtherSettings,
    PolicySettings,
    QLearnSettings,
    ReplayLearnSettings,
    ReplaySettings,
    RNDSettings,
    RolloutSettings,
    TwinCriticLearnSettings,
)
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.utils.lazy import lazy_exports

if TYPE_CHECKING:  # the algorithms import this package, as a user's do
    from rlpipe.ding.networks import QRDQNPolicy
    from rlpipe.policy.algorithms import (
        BCPolicy,
        C51Policy,
        CQLPolicy,
        DDPGPolicy,
        DiscreteCQLPolicy,
        DiscreteSACPolicy,
        DQNPolicy,
        IMPALAPolicy,
        IPPOPolicy,
        IQLPolicy,
        IQNPolicy,
        MAPPOPolicy,
        PPGOffPolicy,
        PPOPolicy,
        PQNPolicy,
        SACPolicy,
        TD3BCPolicy,
        TD3Policy,
        TQCPolicy,
    )

__all__ = [
    "Actor",
    "BCPolicy",
    "C51Policy",
    "CQLPolicy",
    "ClippedLearnSettings",
    "CollectSettings",
    "DDPGPolicy",
    "DQNPolicy",
    "DelayedLearnSettings",
    "DiscreteCQLPolicy",
    "DiscreteSACPolicy",
    "EpsilonGreedySettings",
    "EpsilonSettings",
    "HasValues",
    "IMPALAPolicy",
    "IPPOPolicy",
    "IQLPolicy",
    "IQNPolicy",
    "LearnSettings",
    "MAPPOPolicy",
    "Metrics",
    "NoisyCollectSettings",
    "OffPolicySettings",
    "OfflineLearnSettings",
    "OfflineSettings",
    "OnPolicySettings",
    "OtherSettings",
    "PPGOffPolicy",
    "PPOPolicy",
    "PQNPolicy",
    "Policy",
    "PolicySettings",
    "QLearnSettings",
    "QRDQNPolicy",
    "RNDSettings",
    "ReplayLearnSettings",
    "ReplaySettings",
    "RolloutSettings",
    "SACPolicy",
    "SoftLearnSettings",
    "TD3BCPolicy",
    "TD3Policy",
    "TQCPolicy",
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
    "check_actions",
    "check_envs",
    "ensemble_problem",
    "epsilon_greedy",
    "estimate_advantages",
    "inspect_values",
    "mean_values",
    "minibatches",
    "network_input",
    "play_episodes",
    "policy_of",
    "q_network_problem",
    "replay_loss",
    "to_tensors",
    "torch_threads",
    "twin_critic_problem",
    "valid_rows",
]
_ALGORITHMS = [name for name in __all__ if name not in globals()]
__getattr__ = lazy_exports(__name__, {"rlpipe.policy.algorithms": _ALGORITHMS, "rlpipe.ding.networks": ["QRDQNPolicy"]})
