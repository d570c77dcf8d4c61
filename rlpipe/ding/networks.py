"""DI-engine's names for models and policies that are options of other classes in rlpipe."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rlpipe.model.dqn import DQN
from rlpipe.model.qac import QAC, EnsembleQAC
from rlpipe.policy.algorithms.dqn import DQNPolicy

_QUANTILES = {"num_quantiles": 32, "dueling": False}


def ContinuousQAC(
    obs_shape: Any = None, action_shape: Any = None, action_space: str | None = None, **options: Any
) -> QAC | EnsembleQAC:
    """Build a continuous-action actor-critic: `QAC` with twin critics, or otherwise `EnsembleQAC`, as for DDPG."""
    is_twin = options.pop("twin_critic", "num_critics" not in options)
    return (QAC if is_twin else EnsembleQAC)(obs_shape, action_shape, **options)


def QRDQN(obs_shape: Any = None, action_shape: Any = None, **options: Any) -> DQN:
    """Build a quantile regression DQN (QR-DQN) model: a `DQN` with `num_quantiles`, 32 by default."""
    return DQN(obs_shape, action_shape, **_with_quantiles(options))


class QRDQNPolicy(DQNPolicy):
    """Quantile regression DQN (QR-DQN): a `DQNPolicy` whose default model is `QRDQN`."""

    def __init__(self, cfg: Mapping[str, Any] | None = None, model: nn.Module | None = None) -> None:
        super().__init__(cfg, QRDQN(**(cfg or {}).get("model", {})) if model is None else model)


def _with_quantiles(options: Mapping[str, Any]) -> dict[str, Any]:
    return _QUANTILES | {key: value for key, value in options.items() if value is not None}
