"""The bundled networks, and the parts from which to build your own."""

from rlpipe.model.base import CellName, ModelSettings
from rlpipe.model.clones import CLONE_TEMPERATURE
from rlpipe.model.ding import DRQN, QRDQN, ContinuousQAC
from rlpipe.model.distributional import C51DQN, IQN, C51ModelSettings, IQNModelSettings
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
from rlpipe.model.dqn import DQN, PQN, DQNModelSettings, PQNModelSettings, QNetwork
from rlpipe.model.layers import make_encoder
from rlpipe.model.memory import Memory, PreviousStep
from rlpipe.model.normalizer import ObservationNormalizer, RunningMoments, standardize
from rlpipe.model.ppg import PPG, PhasicNetworks
from rlpipe.model.qac import (
    QAC,
    QVAC,
    DiscreteQAC,
    EnsembleQAC,
    EnsembleSettings,
    QACSettings,
    QActorCritic,
    QVACSettings,
    QVActorCritic,
)
from rlpipe.model.recurrent import Recurrent, RecurrentCell
from rlpipe.model.team import (
    AgentNetwork,
    AgentShare,
    CentralModelSettings,
    TeamModelSettings,
    TeamVAC,
    join_agents,
    observe_agents,
)
from rlpipe.model.vac import VAC, ActorCritic, ActorCriticSettings, RecurrentActorCritic, VACSettings

__all__ = [
    "C51DQN",
    "CLONE_TEMPERATURE",
    "DQN",
    "DRQN",
    "IQN",
    "PPG",
    "PQN",
    "QAC",
    "QRDQN",
    "QVAC",
    "VAC",
    "ActorCritic",
    "ActorCriticSettings",
    "AgentNetwork",
    "AgentShare",
    "C51ModelSettings",
    "Categorical",
    "CellName",
    "CentralModelSettings",
    "ContinuousQAC",
    "DQNModelSettings",
    "DiscreteQAC",
    "Distribution",
    "EnsembleQAC",
    "EnsembleSettings",
    "Gaussian",
    "IQNModelSettings",
    "Joint",
    "Memory",
    "ModelSettings",
    "ObservationNormalizer",
    "PQNModelSettings",
    "PhasicNetworks",
    "PreviousStep",
    "QACSettings",
    "QActorCritic",
    "QNetwork",
    "QVACSettings",
    "QVActorCritic",
    "Recurrent",
    "RecurrentActorCritic",
    "RecurrentCell",
    "RunningMoments",
    "TeamModelSettings",
    "TeamVAC",
    "VACSettings",
    "join_agents",
    "make_encoder",
    "mask_scores",
    "normal_like",
    "observe_agents",
    "parameters_of",
    "standardize",
    "uniform_like",
]
