"""The Q-network."""

from typing import Any, Protocol

from torch import Tensor

from rlpipe.model.base import BundledModel, ModelSettings
from rlpipe.model.layers import encoder, head
from rlpipe.utils.settings import Count, PositiveCount

ActionValues = Tensor | list[Tensor]
"""`[batch, actions]`, or quantiles `[batch, actions, quantiles]`. For several choices, a list with one for each."""


class QNetwork(Protocol):
    """What `DQNPolicy` needs of an `nn.Module`."""

    def __call__(self, obs: Any, /) -> ActionValues:
        """From float32 observations `[batch, ...]` to action values."""


class DQNModelSettings(ModelSettings):
    dueling: bool = True
    """Dueling network: add a state value to centred advantages (Wang et al., 2016)."""
    num_quantiles: PositiveCount | None = None
    """QR-DQN: learn this many quantiles of each action's return, rather than its mean (Dabney et al., 2018)."""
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
        numbers = s.num_quantiles or 1
        self.encoder, width = encoder(s)
        self.action_head = head(s, width, s.head_hidden_size, s.head_layer_num, sum(self.action_sizes) * numbers)
        self.value_head = head(s, width, s.head_hidden_size, s.head_layer_num, numbers) if s.dueling else None

    def forward(self, obs: Any) -> ActionValues:
        features = self.encoder(obs)
        q = self._shaped(self.action_head(features))
        branches = list(q.split(self.action_sizes, 1)) if len(self.action_sizes) > 1 else [q]
        if self.value_head is not None:
            value = self._shaped(self.value_head(features))
            branches = [branch + (value - branch.mean(1, keepdim=True)) for branch in branches]
        return branches if len(branches) > 1 else branches[0]

    def _shaped(self, output: Tensor) -> Tensor:
        quantiles = self.settings.num_quantiles
        return output.unflatten(1, (-1, quantiles)) if quantiles else output
