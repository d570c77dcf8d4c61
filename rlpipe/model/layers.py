"""Encoders and heads."""

import math
from itertools import pairwise

from torch import nn

from rlpipe.model.base import ModelSettings
from rlpipe.model.normalizer import ObservationNormalizer

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


def encoder(settings: ModelSettings) -> nn.Sequential:
    """From an observation to `encoder_hidden_size_list[-1]` features."""
    assert settings.obs_shape is not None
    size = math.prod(settings.obs_shape)
    layers: list[nn.Module] = [nn.Flatten()] if len(settings.obs_shape) > 1 else []
    if settings.normalize_obs:
        layers.append(ObservationNormalizer(size))
    return nn.Sequential(*layers, *_hidden([size, *settings.encoder_hidden_size_list], settings.activation))


def head(settings: ModelSettings, hidden_size: int | None, layer_num: int, outputs: int) -> nn.Sequential:
    """From the encoder's features, through `layer_num` hidden layers, to `outputs` numbers."""
    features = settings.encoder_hidden_size_list[-1]
    widths = [features] + [hidden_size or features] * layer_num
    return nn.Sequential(*_hidden(widths, settings.activation), nn.Linear(widths[-1], outputs))


def init_orthogonal(network: nn.Sequential, output_gain: float = math.sqrt(2)) -> nn.Sequential:
    """Orthogonal weights and zero biases, as policy gradients prefer (Engstrom et al., 2020)."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else math.sqrt(2))
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    return network


def _hidden(widths: list[int], activation: str) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), _ACTIVATIONS[activation]())]
