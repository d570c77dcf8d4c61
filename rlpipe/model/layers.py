"""Encoders and heads."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlpipe.model.base import ModelSettings
from rlpipe.model.normalizer import ObservationNormalizer
from rlpipe.utils.errors import UsageError

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}

_NATURE = ((8, 4), (4, 2), (3, 1))  # kernels and strides (Mnih et al., 2015)
_NATURE_MIN_SIDE = 36  # they leave nothing of a smaller image


def encoder(settings: ModelSettings) -> nn.Sequential:
    """From an observation to `encoder_hidden_size_list[-1]` features."""
    assert settings.obs_shape is not None
    if len(settings.obs_shape) == 3:
        return _image_encoder(settings, *settings.obs_shape)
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
        gain = output_gain if layer is layers[-1] else math.sqrt(2)
        weight = layer.weight.detach()
        weight.copy_(nn.init.orthogonal_(weight.new_empty(weight.shape), gain))  # it cannot fill channels_last
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    return network


def _image_encoder(settings: ModelSettings, channels: int, height: int, width: int) -> nn.Sequential:
    """Three convolutions and a linear layer. A small image, such as a board, gets padded 3x3 kernels."""
    sizes = settings.encoder_hidden_size_list
    if len(sizes) not in (3, 4):
        raise UsageError(
            f"policy.model.encoder_hidden_size_list is {sizes}, but observations of shape {settings.obs_shape} need "
            "the channels of three convolutions and perhaps the width of a linear layer, as in [32, 64, 64, 512]"
        )
    if settings.normalize_obs:
        raise UsageError("policy.model.normalize_obs is for vectors, and images are scaled to [0, 1]; turn it off")
    small = min(height, width) < _NATURE_MIN_SIDE
    layers: list[nn.Module] = [_ChannelsLast()]
    for pair, (kernel, stride) in zip(pairwise([channels, *sizes[:3]]), _NATURE, strict=True):
        if small:
            kernel, stride = 3, 2 if max(height, width) > 12 else 1
        padding = int(small)
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        activation = nn.ReLU(inplace=True) if settings.activation == "relu" else _ACTIVATIONS[settings.activation]()
        layers += [nn.Conv2d(*pair, kernel, stride, padding), activation]
    linear = _hidden([sizes[2] * height * width, sizes[-1]], settings.activation)
    network = nn.Sequential(*layers, nn.Flatten(), *linear)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


class _ChannelsLast(nn.Module):
    """Puts images in the layout that convolutions are fastest in: once, rather than in both forward and backward.

    It is a layer, and not part of `network_input`, because `view` in a user's model may refuse this layout.
    """

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


def _hidden(widths: list[int], activation: str) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), _ACTIVATIONS[activation]())]
