"""Q-networks."""

from typing import Annotated, Any, Protocol, TypeVar

from pydantic import Field
from torch import Tensor, nn

from rlpipe.model.base import Activation, BundledModel, MemorySettings, ModelSettings, RnnInputs, is_unset
from rlpipe.model.layers import encoder, head
from rlpipe.model.memory import split_memory
from rlpipe.utils.defaults import IfRecurrent, IfVectors
from rlpipe.utils.settings import Layers, Size

ActionValues = Tensor | list[Tensor]
"""`[batch, actions]`, or quantiles `[batch, actions, quantiles]`. For several choices, a list with one for each."""


class QNetwork(Protocol):
    """The protocol of a Q-network: what `DQNPolicy` needs of an `nn.Module`."""

    def __call__(self, obs: Any, /) -> ActionValues:
        """From float32 observations `[batch, ...]` to action values. With a `Memory`, from its features."""


class QHeadSettings(ModelSettings):
    dueling: bool = False
    """Dueling network: add a state value to centred advantages (Wang et al., 2016)."""
    head_hidden_size: Size | None = None
    """The width of a head's hidden layers. Left out, it is the encoder's last width."""
    head_layer_num: Layers = 1
    """Hidden layers in each head."""


class DQNModelSettings(QHeadSettings, MemorySettings):
    """`policy.model` of DQN and discrete CQL."""

    encoder_hidden_size_list: Annotated[list[Size], IfVectors([64, 64])] = Field(default=[128, 128, 64], min_length=1)
    activation: Annotated[Activation, IfVectors("tanh")] = "relu"
    head_hidden_size: Annotated[Size | None, IfVectors(16)] = None  # narrow, so that many actions share what they learn
    dueling: bool = True
    rnn_inputs: Annotated[RnnInputs, IfRecurrent(["action"])] = Field(default=None, exclude_if=is_unset)
    num_quantiles: Size | None = None
    """QR-DQN: learn this many quantiles of each action's return, rather than its mean (Dabney et al., 2018)."""


S = TypeVar("S", bound=QHeadSettings)


class QHeads(BundledModel[S]):
    """A plain or dueling head on some features."""

    def add_heads(self, width: int, numbers: int | None = None) -> None:
        """Add heads that give one output per action, or a last axis of `numbers` atoms or quantiles."""
        self._numbers = numbers
        s, count = self.settings, numbers or 1
        self.action_head = head(s, width, s.head_hidden_size, s.head_layer_num, sum(self.action_sizes) * count)
        self.value_head = head(s, width, s.head_hidden_size, s.head_layer_num, count) if s.dueling else None

    def heads(self, features: Tensor) -> ActionValues:
        q = self._shaped(self.action_head(features))
        branches = list(q.split(self.action_sizes, 1)) if len(self.action_sizes) > 1 else [q]
        if self.value_head is not None:
            value = self._shaped(self.value_head(features))
            branches = [branch + (value - branch.mean(1, keepdim=True)) for branch in branches]
        return branches if len(branches) > 1 else branches[0]

    def _shaped(self, output: Tensor) -> Tensor:
        return output.unflatten(1, (-1, self._numbers)) if self._numbers else output


class DQN(QHeads[DQNModelSettings]):
    """DQN's Q-network: an encoder and a plain or dueling head. The options are the keys of `policy.model`."""

    Settings = DQNModelSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.memory, settings = split_memory(self.settings, self.action_sizes)
        self.encoder, width = encoder(settings)
        self.add_heads(width, self.settings.num_quantiles)

    def forward(self, obs: Any) -> ActionValues:
        return self.heads(self.encoder(obs))


class PQNModelSettings(QHeadSettings):
    """`policy.model` of PQN."""

    encoder_hidden_size_list: list[Size] = Field(default=[128, 128], min_length=1)
    head_layer_num: Layers = 0


class PQN(QHeads[PQNModelSettings]):
    """A Q-network with layer normalisation before each of its encoder's activations."""

    Settings = PQNModelSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.encoder, width = encoder(self.settings)
        if self.settings.encoder is None:
            _add_layer_norm(self.encoder)
        self.add_heads(width)

    def forward(self, obs: Any) -> ActionValues:
        return self.heads(self.encoder(obs))


def _add_layer_norm(network: nn.Module) -> None:
    for name, layer in network.named_children():
        if isinstance(layer, nn.Linear):
            setattr(network, name, nn.Sequential(layer, nn.LayerNorm(layer.out_features)))
        elif isinstance(layer, nn.Conv2d):
            setattr(network, name, nn.Sequential(layer, nn.GroupNorm(1, layer.out_channels)))
        else:
            _add_layer_norm(layer)
