"""The bundled networks, and the parts from which to build your own."""

from rlpipe.model.distributions import Categorical, Distribution, Gaussian
from rlpipe.model.dqn import DQN, QNetwork
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.model.ppg import PPG, PhasicNetworks
from rlpipe.model.vac import VAC, ActorCritic

__all__ = [
    "DQN",
    "PPG",
    "VAC",
    "ActorCritic",
    "Categorical",
    "Distribution",
    "Gaussian",
    "ObservationNormalizer",
    "PhasicNetworks",
    "QNetwork",
]
