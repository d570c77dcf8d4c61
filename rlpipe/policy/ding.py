"""DI-engine's names for policies that are options of other classes in rlpipe."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rlpipe.model.ding import QRDQN
from rlpipe.policy.algorithms.dqn import DQNPolicy


class QRDQNPolicy(DQNPolicy):
    """Quantile regression DQN (QR-DQN): a `DQNPolicy` whose default model is `QRDQN`."""

    static_graph = True

    def __init__(self, cfg: Mapping[str, Any] | None = None, model: nn.Module | None = None) -> None:
        super().__init__(cfg, QRDQN(**(cfg or {}).get("model", {})) if model is None else model)
