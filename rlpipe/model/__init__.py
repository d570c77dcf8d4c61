"""The bundled networks, and the parts from which to build your own."""

from rlpipe.model.distributions import Categorical, Distribution, Gaussian, Joint
from rlpipe.model.dqn import DQN, QNetwork
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.model.ppg import PPG, PhasicNetworks
from rlpipe.model.qac import QAC, QActorCritic
from rlpipe.model.recurrent import Recurrent
from rlpipe.model.vac import VAC, ActorCritic, RecurrentActorCritic

__all__ = [
    "DQN",
    "PPG",
    "QAC",
    "VAC",
    "ActorCritic",
    "Categorical",
    "Distribution",
    "Gaussian",
    "Joint",
    "ObservationNormalizer",
    "PhasicNetworks",
    "QActorCritic",
    "QNetwork",
    "Recurrent",
    "RecurrentActorCritic",
]
