"""The algorithms, and the parts from which to write another."""

from rlpipe.policy.base import Policy
from rlpipe.policy.dqn import DQNPolicy
from rlpipe.policy.ppg import PPGOffPolicy
from rlpipe.policy.ppo import PPOPolicy
from rlpipe.policy.sac import SACPolicy
from rlpipe.policy.settings import PolicySettings
from rlpipe.policy.target import TargetNetwork
from rlpipe.policy.td3 import TD3Policy
from rlpipe.policy.tensors import network_input
from rlpipe.policy.update import UpdateStep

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
