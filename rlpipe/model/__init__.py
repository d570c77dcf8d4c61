"""The bundled networks, and the parts from which to build your own."""

from rlpipe.model.base import ModelSettings
from rlpipe.model.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    Joint,
    mask_scores,
    normal_like,
    parameters_of,
    uniform_like,
)
from rlpipe.model.dqn import DQN, DQNModelSettings, QNetwork
from rlpipe.model.layers import make_encoder
from rlpipe.model.normalizer import ObservationNormalizer, RunningMoments, standardize
from rlpipe.model.ppg import PPG, PhasicNetworks
from rlpipe.model.qac import QAC, QVAC, QACSettings, QActorCritic, QVActorCritic
from rlpipe.model.recurrent import Recurrent
from rlpipe.model.team import AgentNetwork, AgentShare, CentralModelSettings, TeamModelSettings, TeamVAC, join_agents
from rlpipe.model.vac import VAC, ActorCritic, ActorCriticSettings, RecurrentActorCritic, VACSettings

__all__ = [
    "DQN",
    "PPG",
    "QAC",
    "QVAC",
    "VAC",
    "ActorCritic",
    "ActorCriticSettings",
    "AgentNetwork",
    "AgentShare",
    "Categorical",
    "CentralModelSettings",
    "DQNModelSettings",
    "Distribution",
    "Gaussian",
    "Joint",
    "ModelSettings",
    "ObservationNormalizer",
    "PhasicNetworks",
    "QACSettings",
    "QActorCritic",
    "QNetwork",
    "QVActorCritic",
    "Recurrent",
    "RecurrentActorCritic",
    "RunningMoments",
    "TeamModelSettings",
    "TeamVAC",
    "VACSettings",
    "join_agents",
    "make_encoder",
    "mask_scores",
    "normal_like",
    "parameters_of",
    "standardize",
    "uniform_like",
]
