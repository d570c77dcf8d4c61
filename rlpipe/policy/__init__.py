"""The algorithms, and the parts from which to write another."""

from rlpipe.compute.tensors import network_input
from rlpipe.compute.update import UpdateStep
from rlpipe.policy.algorithms.dqn import DQNPolicy
from rlpipe.policy.algorithms.ppg import PPGOffPolicy
from rlpipe.policy.algorithms.ppo import PPOPolicy
from rlpipe.policy.algorithms.sac import SACPolicy
from rlpipe.policy.algorithms.td3 import TD3Policy
from rlpipe.policy.base import Policy
from rlpipe.policy.settings import PolicySettings
from rlpipe.policy.target import TargetNetwork

__all__ = [
    "DQNPolicy",
    "PPGOffPolicy",
    "PPOPolicy",
    "Policy",
    "PolicySettings",
    "SACPolicy",
    "TD3Policy",
    "TargetNetwork",
    "UpdateStep",
    "network_input",
]
