"""The algorithms, and the parts from which to write another."""

from rlpipe.policy.base import Policy
from rlpipe.policy.dqn import DQNPolicy
from rlpipe.policy.ppg import PPGOffPolicy
from rlpipe.policy.ppo import PPOPolicy
from rlpipe.policy.sac import SACPolicy
from rlpipe.policy.td3 import TD3Policy
from rlpipe.policy.update import UpdateStep

__all__ = ["DQNPolicy", "PPGOffPolicy", "PPOPolicy", "Policy", "SACPolicy", "TD3Policy", "UpdateStep"]
