"""The actor-critic network."""

from collections.abc import Sequence
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.envs.spaces.actions import ActionKind
from rlpipe.model.base import Activation, BundledModel, CellName, MemorySettings, ModelSettings, is_unset
from rlpipe.model.distributions import Categorical, Distribution, Gaussian, Joint
from rlpipe.model.layers import encoder, head, init_orthogonal
from rlpipe.model.memory import previous_step, with_columns
from rlpipe.model.recurrent import Recurrent
from rlpipe.utils.defaults import IfGame, IfVectors
from rlpipe.utils.settings import Layers, Number, Positive, Rule, Size


class ActorCritic(Protocol):
    """The protocol of an actor-critic network: what `PPOPolicy` needs of an `nn.Module`."""

    def __call__(self, obs: Any, /) -> tuple[Distribution, Tensor]:
        """From float32 observations `[batch, ...]` to a distribution over actions, and values `[batch]`."""


class RecurrentActorCritic(Protocol):
    """A recurrent `nn.Module`, for PPO, IMPALA and BC. It hands `state` and `linked` to a `Recurrent` layer."""

    state_size: int
    """The width of the hidden state."""

    def __call__(self, obs: Any, state: Tensor, linked: Tensor | None, /) -> tuple[Distribution, Tensor, Tensor]:
        """Return the action distribution, the values `[batch]` and the next hidden state."""


class ActorCriticSettings(ModelSettings):
    """`policy.model` of an actor with a state-value critic."""

    action_space: Annotated[ActionKind | None, Rule.FROM_ENV] = None
    """The kind of action space. Left out, it comes from the env, or else is discrete."""
    actor_head_hidden_size: Size | None = None
    """The width of the actor head's hidden layers. Left out, it is the encoder's last width."""
    actor_head_layer_num: Layers = 1
    """Hidden layers in the actor head."""
    critic_head_hidden_size: Size | None = None
    """The width of the critic head's hidden layers. Left out, it is the encoder's last width."""
    critic_head_layer_num: Layers = 1
    """Hidden layers in the critic head."""
    log_std_init: Annotated[Number, Rule.INITIAL_VALUE] = 0.0
    """The initial log standard deviation of continuous actions, which range from -1 to 1."""


class VACSettings(ActorCriticSettings, MemorySettings):
    """`policy.model` of `VAC`, the network of PPO, IMPALA and behaviour cloning."""

    encoder_hidden_size_list: Annotated[list[Size], IfVectors([64, 64]), IfGame([128, 128])] = Field(
        default=[128, 128, 64], min_length=1
    )
    activation: Annotated[Activation, IfVectors("tanh"), IfGame("relu")] = "relu"
    actor_head_layer_num: Annotated[Layers, IfVectors(0)] = 1
    critic_head_layer_num: Annotated[Layers, IfVectors(0)] = 1
    share_encoder: Annotated[bool, IfVectors(False)] = True
    """One encoder for actor and critic, rather than one each."""
    rnn: CellName = None
    value_scale: Annotated[Positive | None, Rule.INITIAL_VALUE] = Field(default=None, exclude_if=is_unset)
    """The factor from the critic's output to its targets. PPO's `learn.value_norm` adapts it. Left out, 1."""


def critic_head(settings: ActorCriticSettings, features: int) -> nn.Sequential:
    layers = head(settings, features, settings.critic_head_hidden_size, settings.critic_head_layer_num, 1)
    return init_orthogonal(layers, 1.0)


class VAC(BundledModel[VACSettings]):
    """An actor-critic network with a state-value critic. The options are the keys of `policy.model`."""

    Settings = VACSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        s = self.settings
        s.action_space = s.action_space or ("discrete" if len(self.action_sizes) == 1 else "multi_discrete")
        self.encoder, features = encoder(s, orthogonal=True)
        self.critic_encoder = None if s.share_encoder else encoder(s, orthogonal=True, second=True)[0]
        width = s.rnn_size or features
        # A small gain makes the first policy nearly uniform.
        actor_head = head(s, width, s.actor_head_hidden_size, s.actor_head_layer_num, sum(self.action_sizes))
        self.actor_head = init_orthogonal(actor_head, 0.01)
        self.critic_head = critic_head(s, width)
        continuous = s.action_space in ("continuous", "hybrid")
        self.log_std = nn.Parameter(torch.full((self.action_sizes[-1],), s.log_std_init)) if continuous else None
        dimensions = self.action_sizes[-1] if continuous else 0
        self.previous = previous_step(s, self.action_sizes[:-1] if continuous else self.action_sizes, dimensions)
        self._start, more = (self.previous.columns, self.previous.output_size) if self.previous else (0, 0)
        count = 1 if s.share_encoder else 2
        memories = [Recurrent(s.rnn, width, features + more) for _ in range(count)] if s.rnn else []
        self.memories = nn.ModuleList(memories)
        self.state_size = self._start + sum(each.state_size for each in memories)
        if s.value_scale is not None:
            self.register_buffer("value_scale", torch.tensor(s.value_scale))
        self.register_load_state_dict_pre_hook(_accept_value_scale)  # type: ignore[no-untyped-call, unused-ignore]

    def forward(self, obs: Any, state: Tensor | None = None, linked: Tensor | None = None) -> Any:
        """As `ActorCritic`, or with `rnn` as `RecurrentActorCritic`."""
        features = [self.encoder(obs)] if self.critic_encoder is None else [self.encoder(obs), self.critic_encoder(obs)]
        if state is None:
            return self._heads(features)
        if self.previous is not None:
            previous = self.previous(state)
            features = [torch.cat([each, previous], 1) for each in features]
        parts = zip(self.memories, features, state[:, self._start :].chunk(len(features), 1), strict=True)
        outputs, states = zip(*(memory(given, part, linked) for memory, given, part in parts), strict=True)
        return *self._heads(outputs), with_columns(state, self._start, torch.cat(states, 1))

    def _heads(self, features: Sequence[Tensor]) -> tuple[Distribution, Tensor]:
        output, value = self.actor_head(features[0]), self.critic_head(features[-1]).squeeze(-1)
        return distribution_of(output, self.action_sizes, self.log_std), value


def distribution_of(output: Tensor, sizes: list[int], log_std: Tensor | None) -> Distribution:
    """Build the action distribution from the logits of each discrete part, followed by any continuous means."""
    if len(sizes) == 1:
        return Categorical(output) if log_std is None else Gaussian(output, log_std)
    *firsts, last = output.split(sizes, 1)
    if log_std is None:
        return Joint([Categorical(logits) for logits in (*firsts, last)])
    return Joint([Categorical(logits) for logits in firsts], Gaussian(last, log_std))


def _accept_value_scale(model: VAC, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Register the `value_scale` buffer before loading weights that have one, as PPO's do."""
    if f"{prefix}value_scale" in state and not hasattr(model, "value_scale"):
        model.register_buffer("value_scale", next(model.parameters()).new_ones(()))
