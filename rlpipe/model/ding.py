"""DI-engine's names for models that are options of other classes in rlpipe."""

from typing import Any

from rlpipe.model.dqn import DQN
from rlpipe.model.qac import QAC, EnsembleQAC


def ContinuousQAC(
    obs_shape: Any = None, action_shape: Any = None, action_space: str | None = None, **options: Any
) -> QAC | EnsembleQAC:
    """Build a continuous-action actor-critic: `QAC` with twin critics, or otherwise `EnsembleQAC`, as for DDPG."""
    is_twin = options.pop("twin_critic", "num_critics" not in options)
    return (QAC if is_twin else EnsembleQAC)(obs_shape, action_shape, **options)


def QRDQN(obs_shape: Any = None, action_shape: Any = None, **options: Any) -> DQN:
    """Build a quantile regression DQN (QR-DQN) model: a `DQN` with `num_quantiles`, 32 by default."""
    given = {key: value for key, value in options.items() if value is not None}
    return DQN(obs_shape, action_shape, **{"num_quantiles": 32, "dueling": False, **given})


def DRQN(obs_shape: Any = None, action_shape: Any = None, **options: Any) -> DQN:
    """Build a deep recurrent Q-network (DRQN): a `DQN` with `rnn`, an LSTM by default."""
    return DQN(obs_shape, action_shape, **{"rnn": "lstm", **options})
