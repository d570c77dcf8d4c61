"""Actor-critic networks with Q-function critics, for SAC, TD3, DDPG, TQC and offline RL."""

import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.model.base import BundledModel, MemorySettings, RnnInputs, is_unset
from rlpipe.model.distributions import Gaussian
from rlpipe.model.layers import encoder, flattener, head, hidden_layers
from rlpipe.model.memory import split_memory
from rlpipe.utils.defaults import IfRecurrent
from rlpipe.utils.settings import Copies, Layers, Size

_LOG_STD_RANGE = -20, 2
_NEARLY_ONE = 0.999


class QActorCritic(Protocol):
    """What `SACPolicy` and `TD3Policy` need of an `nn.Module`: two submodules that share no parameter.

    Either may have a `Memory`, and then takes its features in place of observations.
    """

    actor: Callable[[Any], Gaussian]
    """From observations to a Gaussian, whose samples tanh then squashes. TD3 uses only its mean."""
    critic: Callable[[Any, Tensor], tuple[Tensor, Tensor]]
    """From observations and actions in [-1, 1] to two independent estimates of their value, each `[batch]`."""


class QVActorCritic(QActorCritic, Protocol):
    """What `IQLPolicy` needs of an `nn.Module`: `QActorCritic` plus a state-value network."""

    value: Callable[[Any], Tensor]
    """From observations to their state values, `[batch]`."""


def without_unused_value(weights: Mapping[str, Tensor], model: nn.Module) -> Mapping[str, Tensor]:
    """Drop the state-value network from the weights of a `QVActorCritic`, if `model` is only a `QActorCritic`."""
    if hasattr(model, "actor") and hasattr(model, "critic") and not hasattr(model, "value"):
        return {name: tensor for name, tensor in weights.items() if not name.startswith("value.")}
    return weights


class QACSettings(MemorySettings):
    """`policy.model` of an actor with Q-function critics, as in SAC and TD3."""

    encoder_hidden_size_list: list[Size] = Field(default=[256, 256], min_length=1)
    """The widths of the layers of the actor, and of each Q-function."""
    actor_head_hidden_size: Size | None = None
    """The width of the actor head's hidden layers. Left out, it is the encoder's last width."""
    actor_head_layer_num: Layers = 0
    """Hidden layers in the actor head."""
    critic_head_hidden_size: Size | None = None
    """The width of the critic heads' hidden layers. Left out, it is the encoder's last width."""
    critic_head_layer_num: Layers = 0
    """Hidden layers in each critic head."""
    mean_is_action: bool = Field(default=False, exclude_if=operator.not_)
    """The actor outputs its greedy action, as a clone does, rather than the value whose tanh that is."""
    rnn_inputs: Annotated[RnnInputs, IfRecurrent(["action"])] = Field(default=None, exclude_if=is_unset)


class QAC(BundledModel[QACSettings]):
    """A Gaussian actor and twin Q-functions, for SAC and TD3. The options are the keys of `policy.model`."""

    Settings = QACSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.actor = _Actor(self.settings, sum(self.action_sizes))
        self.critic = _Twins(self.settings, sum(self.action_sizes))


class QVACSettings(QACSettings):
    """`policy.model` of `QVAC`, the network of IQL."""

    state_dependent_std: bool = Field(default=False, exclude_if=operator.not_)
    """Predict the actor's standard deviation from the observation. Left out, all states share one."""


class QVAC(QAC):
    """`QAC` with a state-value network, for IQL. The actor has one standard deviation for all states.

    With one for each state, the easy states get a tiny one, and so outweigh all others in the cloning loss.
    """

    Settings = QVACSettings
    settings: QVACSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, **options)
        s = self.settings
        if not s.state_dependent_std:
            self.actor.share_std()
        features, width = encoder(s, second=True)
        layers = head(s, width, s.critic_head_hidden_size, s.critic_head_layer_num, 1)
        self.value = nn.Sequential(features, layers, nn.Flatten(0))


class EnsembleSettings(QACSettings):
    """`policy.model` of an actor with an ensemble of critics, as in DDPG and TQC."""

    num_critics: Copies = 1
    """The number of Q-functions."""
    num_quantiles: Size | None = None
    """The number of return quantiles that each critic predicts. Left out, it predicts the mean."""


class EnsembleQAC(BundledModel[EnsembleSettings]):
    """For DDPG and TQC: `QAC`'s actor, and a `critic` that gives `[batch, critics, quantiles or 1]`."""

    Settings = EnsembleSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.actor = _Actor(self.settings, sum(self.action_sizes))
        self.critic = _Ensemble(self.settings, sum(self.action_sizes))


class DiscreteQAC(BundledModel[QACSettings]):
    """For discrete SAC: an `actor` that gives logits, and a `critic` with two Q-values, each `[batch, actions]`."""

    Settings = QACSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        s, count = self.settings, sum(self.action_sizes)
        self.actor = _DiscreteActor(s, count)
        self.critic = _DiscreteTwins(s, count)


class _Actor(nn.Module):
    def __init__(self, s: QACSettings, dimensions: int) -> None:
        super().__init__()
        self.memory, s = split_memory(s, dimensions=dimensions)
        self.encoder, width = encoder(s)
        self.head = head(s, width, s.actor_head_hidden_size, s.actor_head_layer_num, 2 * dimensions)
        self.shares_std, self._mean_is_action = False, s.mean_is_action

    def share_std(self) -> None:
        """Use the output layer's bias alone as the log standard deviation.

        Its weights stay, at zero, so that SAC's actor can load them and be the same Gaussian.
        """
        self.shares_std = True
        for parameter in self.head[-1].parameters():
            parameter.detach().chunk(2)[1].zero_()

    def forward(self, obs: Any) -> Gaussian:
        mean, log_std = self.head(self.encoder(obs)).chunk(2, 1)
        if self.shares_std:
            output: Any = self.head[-1]
            log_std = output.bias.chunk(2)[1]
        if self._mean_is_action:  # the clamp passes gradients, or an action at a bound could never leave it
            inside = mean + (mean.clamp(-_NEARLY_ONE, _NEARLY_ONE) - mean).detach()
            mean = ((1 + inside) / (1 - inside)).log() / 2
        return Gaussian(mean, log_std.clamp(*_LOG_STD_RANGE))


class _Twins(nn.Module):
    def __init__(self, s: QACSettings, dimensions: int) -> None:
        super().__init__()
        self.memory, s = split_memory(s, dimensions=dimensions, second=True)
        layers, (features, *widths) = flattener(s, second=True)
        self.flattener = nn.Sequential(*layers)
        self.first, self.second = (_q_function(s, features + dimensions, widths or [features], 1) for _ in range(2))

    def forward(self, obs: Any, action: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([self.flattener(obs), action], 1)
        return self.first(both).squeeze(1), self.second(both).squeeze(1)


class _Ensemble(nn.Module):
    def __init__(self, s: EnsembleSettings, dimensions: int) -> None:
        super().__init__()
        layers, (features, *widths) = flattener(s, second=True)
        self.flattener = nn.Sequential(*layers)
        sizes = features + dimensions, widths or [features]
        self.members = nn.ModuleList(_q_function(s, *sizes, s.num_quantiles or 1) for _ in range(s.num_critics))

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        both = torch.cat([self.flattener(obs), action], 1)
        return torch.stack([member(both) for member in self.members], 1)


class _DiscreteActor(nn.Sequential):
    def __init__(self, s: QACSettings, actions: int) -> None:
        memory, s = split_memory(s, [actions])
        features, width = encoder(s)
        super().__init__(features, head(s, width, s.actor_head_hidden_size, s.actor_head_layer_num, actions))
        self.memory = memory

    def forward(self, obs: Any) -> Any:
        return self[1](self[0](obs))


class _DiscreteTwins(nn.Module):
    def __init__(self, s: QACSettings, actions: int) -> None:
        super().__init__()
        self.memory, s = split_memory(s, [actions], second=True)
        layers, (features, *widths) = flattener(s, second=True)
        self.flattener = nn.Sequential(*layers)
        self.first, self.second = (_q_function(s, features, widths or [features], actions) for _ in range(2))

    def forward(self, obs: Any) -> tuple[Tensor, Tensor]:
        features = self.flattener(obs)
        return self.first(features), self.second(features)


def _q_function(s: QACSettings, inputs: int, widths: list[int], outputs: int) -> nn.Sequential:
    body = hidden_layers([inputs, *widths], s.activation)
    return nn.Sequential(*body, *head(s, widths[-1], s.critic_head_hidden_size, s.critic_head_layer_num, outputs))
