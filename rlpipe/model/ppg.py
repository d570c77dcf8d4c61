"""The two networks of phasic policy gradient."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from rlpipe.model.base import BundledModel
from rlpipe.model.layers import encoder
from rlpipe.model.vac import VAC, ActorCritic, ActorCriticSettings, critic_head


class PhasicNetworks(Protocol):
    """What `PPGOffPolicy` needs of an `nn.Module`: two submodules that share no parameter."""

    actor: ActorCritic
    """The policy, with its auxiliary value."""
    critic: Callable[[Any], Tensor]
    """From observations to the values `[batch]` that advantages are estimated from."""


class PPG(BundledModel[ActorCriticSettings]):
    """A policy network with an auxiliary value head, and a value network. The options are `policy.model`'s keys."""

    Settings = ActorCriticSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        s = self.settings
        self.actor = VAC(**s.model_dump(), share_encoder=True)
        s.action_space = self.actor.settings.action_space
        critic_encoder, width = encoder(s, orthogonal=True, second=True)
        self.critic = nn.Sequential(critic_encoder, critic_head(s, width), nn.Flatten(0))
