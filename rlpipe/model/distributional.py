"""Distributional Q-networks: categorical (C51) and implicit quantile (IQN)."""

import math
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from rlpipe.model.dqn import ActionValues, QHeads, QHeadSettings
from rlpipe.model.layers import encoder
from rlpipe.utils.settings import Number, Size


class C51ModelSettings(QHeadSettings):
    """`policy.model` of C51: the Q-network, and the support of its return distribution."""

    n_atom: Size = Field(default=51, ge=2)
    """The number of atoms: evenly spaced returns from `v_min` to `v_max`, each of which gets a probability."""
    v_min: Number | None = None
    """The lowest discounted return that C51 can represent. Left out, the range grows to fit the returns."""
    v_max: Number | None = None
    """The highest such return. Set both or neither. With both, `reward_norm` is off by default."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError("v_min should be below v_max")
        return self


class C51DQN(QHeads[C51ModelSettings]):
    """C51's network, from observations to logits `[batch, actions, atoms]`. The options are `policy.model`'s keys."""

    Settings = C51ModelSettings

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.encoder, width = encoder(self.settings)
        self.add_heads(width, self.settings.n_atom)

    def forward(self, obs: Any) -> ActionValues:
        return self.heads(self.encoder(obs))


class IQNModelSettings(QHeadSettings):
    """`policy.model` of IQN."""

    num_quantiles: Size = 32
    """The number of quantiles: sampled per transition in an update, and evenly spaced when acting."""
    quantile_embedding_size: Size = 64
    """The size of the cosine embedding of a quantile fraction (tau)."""


class IQN(QHeads[IQNModelSettings]):
    """IQN's network, from observations and fractions `tau` `[batch, n]` to return quantiles `[batch, actions, n]`."""

    Settings = IQNModelSettings
    frequencies: Tensor

    def __init__(self, obs_shape: Any = None, action_shape: Any = None, **options: Any) -> None:
        super().__init__(obs_shape, action_shape, options)
        self.encoder, width = encoder(self.settings)
        size = self.settings.quantile_embedding_size
        self.register_buffer("frequencies", math.pi * torch.arange(size))
        self.embedding = nn.Sequential(nn.Linear(size, width), nn.ReLU())
        self.add_heads(width)

    def forward(self, obs: Any, tau: Tensor) -> ActionValues:
        features = self.encoder(obs)[:, None] * self.embedding((tau[:, :, None] * self.frequencies).cos())
        q = self.heads(features.flatten(0, 1))
        branches = q if isinstance(q, list) else [q]
        branches = [each.unflatten(0, (-1, tau.shape[1])).transpose(1, 2) for each in branches]
        return branches if len(branches) > 1 else branches[0]
