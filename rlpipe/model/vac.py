"""The actor-critic network."""

from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from rlpipe.model.base import BundledModel, ModelSettings
from rlpipe.model.distributions import Categorical, Distribution, Gaussian
from rlpipe.model.layers import encoder, head, init_orthogonal
from rlpipe.utils.settings import Count, Number, PositiveCount


class ActorCritic(Protocol):
    """What `PPOPolicy` needs of an `nn.Module`."""

    def __call__(self, obs: Tensor, /) -> tuple[Distribution, Tensor]:
        """From float32 observations `[batch, ...]` to a distribution over actions, and values `[batch]`."""


class ActorCriticSettings(ModelSettings):
    action_space: Literal["discrete", "continuous"] | None = None
    """The kind of action. Left out, it comes from the env, or else is discrete."""
    actor_head_hidden_size: PositiveCount | None = None
    """The width of the actor head's hidden layers. Left out, it is the encoder's last width."""
    actor_head_layer_num: Count = 1
    """Hidden layers in the actor head."""
    critic_head_hidden_size: PositiveCount | None = None
    """The width of the critic head's hidden layers. Left out, it is the encoder's last width."""
    critic_head_layer_num: Count = 1
    """Hidden layers in the critic head."""
    log_std_init: Number = 0.0
    """The first log deviation of continuous actions, whose range counts as -1 to 1."""


class VACSettings(ActorCriticSettings):
    share_encoder: bool = True
    """One encoder for actor and critic, rather than one each."""


def critic_head(settings: ActorCriticSettings) -> nn.Sequential:
    return init_orthogonal(head(settings, settings.critic_head_hidden_size, settings.critic_head_layer_num, 1), 1.0)


class VAC(BundledModel[VACSettings]):
    """A policy and a state value. The options are the keys of `policy.model`."""

    Settings = VACSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        s = self.settings
        s.action_space = s.action_space or "discrete"
        self.encoder = init_orthogonal(encoder(s))
        self.critic_encoder = None if s.share_encoder else init_orthogonal(encoder(s))
        # A small gain makes the first policy nearly uniform.
        actor_head = head(s, s.actor_head_hidden_size, s.actor_head_layer_num, self.action_size)
        self.actor_head = init_orthogonal(actor_head, 0.01)
        self.critic_head = critic_head(s)
        continuous = s.action_space == "continuous"
        self.log_std = nn.Parameter(torch.full((self.action_size,), s.log_std_init)) if continuous else None

    def forward(self, obs: Tensor) -> tuple[Distribution, Tensor]:
        features = self.encoder(obs)
        output = self.actor_head(features)
        value = self.critic_head(features if self.critic_encoder is None else self.critic_encoder(obs)).squeeze(-1)
        return Categorical(output) if self.log_std is None else Gaussian(output, self.log_std), value
