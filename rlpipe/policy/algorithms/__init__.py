"""The bundled algorithms, a file each."""

from rlpipe.policy.algorithms.bc import BCPolicy as BCPolicy
from rlpipe.policy.algorithms.cql import CQLPolicy as CQLPolicy
from rlpipe.policy.algorithms.discrete_cql import DiscreteCQLPolicy as DiscreteCQLPolicy
from rlpipe.policy.algorithms.dqn import DQNPolicy as DQNPolicy
from rlpipe.policy.algorithms.impala import IMPALAPolicy as IMPALAPolicy
from rlpipe.policy.algorithms.iql import IQLPolicy as IQLPolicy
from rlpipe.policy.algorithms.mappo import IPPOPolicy as IPPOPolicy
from rlpipe.policy.algorithms.mappo import MAPPOPolicy as MAPPOPolicy
from rlpipe.policy.algorithms.ppg import PPGOffPolicy as PPGOffPolicy
from rlpipe.policy.algorithms.ppo import PPOPolicy as PPOPolicy
from rlpipe.policy.algorithms.sac import SACPolicy as SACPolicy
from rlpipe.policy.algorithms.td3 import TD3Policy as TD3Policy
from rlpipe.policy.algorithms.td3bc import TD3BCPolicy as TD3BCPolicy
