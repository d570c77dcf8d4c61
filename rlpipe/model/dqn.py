"""The Q-network."""

from typing import Any, Protocol

from torch import Tensor

from rlpipe.model.base import BundledModel, ModelSettings
from rlpipe.model.layers import encoder, head
from rlpipe.utils.settings import Count, PositiveCount


class QNetwork(Protocol):
    """What `DQNPolicy` needs of an `nn.Module`."""

    def __call__(self, obs: Tensor, /) -> Tensor:
        """From float32 observations `[batch, ...]` to action values `[batch, actions]`."""


class DQNModelSettings(ModelSettings):
    dueling: bool = True
    """Add a state value to centred advantages (Wang et al., 2016)."""
    head_hidden_size: PositiveCount | None = None
    """The width of a head's hidden layers. Left out, it is the encoder's last width."""
    head_layer_num: Count = 1
    """Hidden layers in each head."""


class DQN(BundledModel[DQNModelSettings]):
    """An encoder and a plain or dueling head. The options are the keys of `policy.model`."""

    Settings = DQNModelSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        s = self.settings
        self.encoder = encoder(s)
        self.action_head = head(s, s.head_hidden_size, s.head_layer_num, self.action_size)
        self.value_head = head(s, s.head_hidden_size, s.head_layer_num, 1) if s.dueling else None

    def forward(self, obs: Tensor) -> Tensor:
        features = self.encoder(obs)
        q: Tensor = self.action_head(features)
        if self.value_head is not None:
            q = q + (self.value_head(features) - q.mean(-1, keepdim=True))
        return q
