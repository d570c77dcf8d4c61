"""The algorithms, and the parts from which they are written. The bundled ones use nothing that is not public."""

from rlpipe.compute.settings import LrSchedule
from rlpipe.compute.tensors import network_input, to_tensors
from rlpipe.compute.threads import torch_threads
from rlpipe.compute.update import Metrics, UpdateStep
from rlpipe.policy.acting import (
    Acting,
    DeterministicActor,
    EpsilonGreedy,
    SquashedGaussian,
    StochasticActor,
    actor_critic_outputs,
)
from rlpipe.policy.action_values import (
    action_value,
    best_action,
    epsilon_greedy,
    inspect_values,
    mean_values,
    q_network_problem,
)
from rlpipe.policy.actor import Actor
from rlpipe.policy.actor_critic import HasValues, actor_critic_loss, estimate_advantages, next_inputs
from rlpipe.policy.algorithms.bc import BCPolicy
from rlpipe.policy.algorithms.c51 import C51Policy
from rlpipe.policy.algorithms.cql import CQLPolicy
from rlpipe.policy.algorithms.dagger import DAggerPolicy
from rlpipe.policy.algorithms.ddpg import DDPGPolicy
from rlpipe.policy.algorithms.discrete_cql import DiscreteCQLPolicy
from rlpipe.policy.algorithms.discrete_sac import DiscreteSACPolicy
from rlpipe.policy.algorithms.dqn import DQNPolicy
from rlpipe.policy.algorithms.gail import GAILPolicy
from rlpipe.policy.algorithms.impala import IMPALAPolicy
from rlpipe.policy.algorithms.iql import IQLPolicy
from rlpipe.policy.algorithms.iqn import IQNPolicy
from rlpipe.policy.algorithms.mappo import IPPOPolicy, MAPPOPolicy
from rlpipe.policy.algorithms.ppg import PPGOffPolicy
from rlpipe.policy.algorithms.ppo import PPOPolicy, PPOSettings
from rlpipe.policy.algorithms.pqn import PQNPolicy
from rlpipe.policy.algorithms.r2d2 import R2D2Policy
from rlpipe.policy.algorithms.sac import SACPolicy
from rlpipe.policy.algorithms.td3 import TD3Policy
from rlpipe.policy.algorithms.td3bc import TD3BCPolicy
from rlpipe.policy.algorithms.tqc import TQCPolicy
from rlpipe.policy.base import Policy, algorithm_name, policy_of
from rlpipe.policy.batches import (
    agreed,
    as_sequences,
    minibatch_sequence_length,
    minibatch_updates,
    minibatches,
    replay_loss,
    rollout_rows,
    valid_rows,
)
from rlpipe.policy.behavior import BehaviorLearnSettings, BehaviorModel
from rlpipe.policy.checks import check_actions, check_env, check_envs, check_random_actions
from rlpipe.policy.constraints import ConstrainedSettings, LagrangeSettings, excess_over
from rlpipe.policy.ding import QRDQNPolicy
from rlpipe.policy.episodes import play_episodes
from rlpipe.policy.experts import FunctionExpert, PolicyExpert
from rlpipe.policy.losses import (
    clone_kl,
    next_q_value,
    q_learning_losses,
    smoothed_next_value,
    soft_actor_loss,
    squared_td_loss,
    twin_q_values,
)
from rlpipe.policy.matches import play_matches, try_out
from rlpipe.policy.memory import advance, recall, recall_next, row_mean, transitions
from rlpipe.policy.players import Player, PolicyPlayer, take_turns
from rlpipe.policy.protocols import actor_critic_problem, ensemble_problem, twin_critic_problem
from rlpipe.policy.proximal import (
    ProximalLearnSettings,
    adapt_value_scale,
    adopt_value_scale,
    explained_variance,
    normalize_targets,
    ppo_epochs,
    ppo_loss,
    with_kl_guard,
    with_metrics,
)
from rlpipe.policy.rollouts import PureEnvs, roll_out
from rlpipe.policy.settings import (
    ClippedLearnSettings,
    CollectSettings,
    DatasetSettings,
    DelayedLearnSettings,
    EpsilonGreedySettings,
    EpsilonSettings,
    ExpertName,
    LearnSettings,
    NoisyCollectSettings,
    OfflineLearnSettings,
    OfflineSettings,
    OffPolicySettings,
    OnPolicySettings,
    OtherSettings,
    PolicySettings,
    PriorityReplaySettings,
    QLearnSettings,
    ReplayLearnSettings,
    ReplaySettings,
    RNDSettings,
    RolloutSettings,
    SequenceSettings,
    TwinCriticLearnSettings,
    WarmUpSettings,
)
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.temperature import SoftLearnSettings, Temperature
from rlpipe.policy.updates import finish_updates

__all__ = [
    "Acting",
    "Actor",
    "BCPolicy",
    "BehaviorLearnSettings",
    "BehaviorModel",
    "C51Policy",
    "CQLPolicy",
    "ClippedLearnSettings",
    "CollectSettings",
    "ConstrainedSettings",
    "DAggerPolicy",
    "DDPGPolicy",
    "DQNPolicy",
    "DatasetSettings",
    "DelayedLearnSettings",
    "DeterministicActor",
    "DiscreteCQLPolicy",
    "DiscreteSACPolicy",
    "EpsilonGreedy",
    "EpsilonGreedySettings",
    "EpsilonSettings",
    "ExpertName",
    "FunctionExpert",
    "GAILPolicy",
    "HasValues",
    "IMPALAPolicy",
    "IPPOPolicy",
    "IQLPolicy",
    "IQNPolicy",
    "LagrangeSettings",
    "LearnSettings",
    "LrSchedule",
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
    "PPOSettings",
    "PQNPolicy",
    "Player",
    "Policy",
    "PolicyExpert",
    "PolicyPlayer",
    "PolicySettings",
    "PriorityReplaySettings",
    "ProximalLearnSettings",
    "PureEnvs",
    "QLearnSettings",
    "QRDQNPolicy",
    "R2D2Policy",
    "RNDSettings",
    "ReplayLearnSettings",
    "ReplaySettings",
    "RolloutSettings",
    "SACPolicy",
    "SequenceSettings",
    "SoftLearnSettings",
    "SquashedGaussian",
    "StochasticActor",
    "TD3BCPolicy",
    "TD3Policy",
    "TQCPolicy",
    "TargetNetwork",
    "Temperature",
    "TwinCriticLearnSettings",
    "UpdateStep",
    "WarmUpSettings",
    "action_value",
    "actor_critic_loss",
    "actor_critic_outputs",
    "actor_critic_problem",
    "adapt_value_scale",
    "adopt_value_scale",
    "advance",
    "agreed",
    "algorithm_name",
    "as_sequences",
    "best_action",
    "check_actions",
    "check_env",
    "check_envs",
    "check_random_actions",
    "clone_kl",
    "ensemble_problem",
    "epsilon_greedy",
    "estimate_advantages",
    "excess_over",
    "explained_variance",
    "finish_updates",
    "inspect_values",
    "mean_values",
    "minibatch_sequence_length",
    "minibatch_updates",
    "minibatches",
    "network_input",
    "next_inputs",
    "next_q_value",
    "normalize_targets",
    "play_episodes",
    "play_matches",
    "policy_of",
    "ppo_epochs",
    "ppo_loss",
    "q_learning_losses",
    "q_network_problem",
    "recall",
    "recall_next",
    "replay_loss",
    "roll_out",
    "rollout_rows",
    "row_mean",
    "smoothed_next_value",
    "soft_actor_loss",
    "squared_td_loss",
    "take_turns",
    "to_tensors",
    "torch_threads",
    "transitions",
    "try_out",
    "twin_critic_problem",
    "twin_q_values",
    "valid_rows",
    "with_kl_guard",
    "with_metrics",
]
