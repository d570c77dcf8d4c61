"""Encoders and heads."""

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.envs.spaces.observations import in_order
from rlpipe.model.base import ModelSettings
from rlpipe.model.normalizer import ObservationNormalizer, PartNormalizer, PixelNormalizer, normalizer_for
from rlpipe.model.shapes import AsDeclared, declared_zeros, encoded_shapes
from rlpipe.utils.errors import UsageError
from rlpipe.utils.imports import import_name

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),  # in place halves an update's memory traffic
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}

_NATURE = ((8, 4), (4, 2), (3, 1))  # kernels and strides (Mnih et al., 2015)
_NATURE_MIN_SIDE = 36  # a smaller image is too small for those convolutions
_PART_SIZES = [32, 64, 64, 256]  # for an image that `encoder_hidden_size_list` does not describe


def make_encoder(obs_shape: Any, **options: Any) -> tuple[nn.Sequential, int]:
    """Build an observation encoder from keys of `policy.model`. Return it and its number of output features.

    It reads `encoder_hidden_size_list`, `activation`, `normalize_obs`, `encoder` and `encoder_kwargs`, and leaves any
    other key to the caller's own model.
    """
    return encoder(ModelSettings.parse({"obs_shape": obs_shape, **options}, "policy.model"))


def encoder(settings: ModelSettings, orthogonal: bool = False, second: bool = False) -> tuple[nn.Sequential, int]:
    """Build an encoder, and return it with its output width. A `second` encoder shares no weights with the first."""
    layers, widths = flattener(settings, second)
    if settings.encoder is not None:  # its weights may be pretrained
        return nn.Sequential(*layers), widths[0]
    network = nn.Sequential(*layers, *hidden_layers(widths, settings.activation))
    return init_orthogonal(network) if orthogonal else network, widths[-1]


def flattener(settings: ModelSettings, second: bool = False) -> tuple[list[nn.Module], list[int]]:
    """Return the layers that flatten an observation, and the widths of that vector and of the layers to follow."""
    shape: Any = encoded_shapes(settings.obs_shape) if isinstance(settings.obs_shape, dict) else settings.obs_shape
    sizes = settings.encoder_hidden_size_list
    chosen = settings.normalize_obs
    if isinstance(chosen, list) and (not isinstance(shape[0], list) or len(chosen) != len(shape)):
        raise UsageError(
            f"policy.model.normalize_obs is {chosen}, but observations have the shape {shape}; give true or false, "
            "or for a Dict or Tuple one of them for each part"
        )
    if settings.encoder is not None:
        layers, width = _own_encoder(settings, second)
        return [*_normalizers(chosen, shape), *layers], [width, *sizes]
    if isinstance(shape[0], list):
        parts = _Parts(settings, shape)
        first = _normalizers(chosen, shape) if isinstance(chosen, list) else []
        return [*first, parts], [parts.width, *sizes]
    if len(shape) != 3:
        return _vector_layers(settings, math.prod(shape), len(shape) > 1), [math.prod(shape), *sizes]
    if len(sizes) > 4:
        raise UsageError(
            f"policy.model.encoder_hidden_size_list is {sizes}, but observations of shape {shape} need "
            "the channels of three convolutions and perhaps the width of a linear layer, as in [32, 64, 64, 512]"
        )
    if len(sizes) < 3:  # too few to be the convolutions' channels, so they are linear layers after the default ones
        image_sizes, widths = _PART_SIZES, [_PART_SIZES[-1], *sizes]
    else:
        image_sizes, widths = sizes, sizes[-1:]
    layers = _image_layers(image_sizes, settings.activation, *shape)
    if chosen is True:
        layers.insert(1, PixelNormalizer(shape))
    return layers, widths


def head(
    settings: ModelSettings, features: int, hidden_size: int | None, layer_num: int, outputs: int
) -> nn.Sequential:
    """Build an MLP head from `features` inputs, through `layer_num` hidden layers, to `outputs` outputs."""
    widths = [features] + [hidden_size or features] * layer_num
    return nn.Sequential(*hidden_layers(widths, settings.activation), nn.Linear(widths[-1], outputs))


def hidden_layers(widths: list[int], activation: str) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), _ACTIVATIONS[activation]())]


def fill_orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    """`nn.init.orthogonal_` on one thread, since its QR decomposition rounds differently with each number of them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        weight.detach().copy_(nn.init.orthogonal_(weight.new_empty(weight.shape), gain))  # it cannot fill channels_last
    finally:
        torch.set_num_threads(threads)


def init_orthogonal(network: nn.Sequential, output_gain: float = math.sqrt(2)) -> nn.Sequential:
    """Orthogonal weights and zero biases, as policy gradients prefer (Engstrom et al., 2020)."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        gain = output_gain if layer is layers[-1] else math.sqrt(2)
        fill_orthogonal(layer.weight, gain)
        assert layer.bias is not None
        nn.init.zeros_(layer.bias)
    return network


def _own_encoder(settings: ModelSettings, second: bool) -> tuple[list[nn.Module], int]:
    given, shape = settings.encoder, settings.obs_shape
    name = type(given).__name__ if isinstance(given, nn.Module) else given
    is_declared = isinstance(shape, dict)
    is_composite = is_declared or isinstance(shape[0], list)
    try:
        if isinstance(given, nn.Module):
            network = copy.deepcopy(given) if second else given
        else:
            kind = import_name(str(given), "policy.model.encoder")
            network = kind(shape if is_declared else tuple(shape), **settings.encoder_kwargs)
    except TypeError as error:
        raise UsageError(
            f"policy.model.encoder is built as {name}(obs_shape, **encoder_kwargs), but: {error}"
        ) from None
    if not isinstance(network, nn.Module):
        raise UsageError(f"policy.model.encoder is {name}, which gave a {type(network).__name__} and not an nn.Module")
    if is_declared:
        return [AsDeclared(shape), network], _count_features(network, name, declared_zeros(shape, 2))
    if is_composite and not hasattr(network, "output_size"):
        raise UsageError(
            f"For Dict or Tuple observations, {name} needs an attribute output_size: its number of features"
        )
    width: Any = network.output_size if is_composite else _count_features(network, name, torch.zeros(2, *shape))
    return [network], width


def _normalizers(chosen: bool | list[bool] | str, shape: list[Any]) -> list[nn.Module]:
    """The layer, if any, that standardises observations and keeps their shapes."""
    if not isinstance(shape[0], list):
        return [normalizer_for(shape)] if chosen is True else []
    if chosen is True:
        chosen = [len(part) != 3 for part in shape]
    return [PartNormalizer(shape, chosen)] if isinstance(chosen, list) else []


def _count_features(network: nn.Module, name: str, obs: Any) -> int:
    modes = {layer: layer.training for layer in network.modules()}
    try:
        with torch.no_grad():
            features = network.eval()(obs)
    except Exception as error:
        shapes = list(obs.shape) if isinstance(obs, Tensor) else obs
        raise UsageError(f"The encoder {name} raised {error!r} on observations of shape {shapes}") from error
    for layer, training in modes.items():
        layer.training = training
    if not isinstance(features, Tensor) or features.ndim != 2:
        found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise UsageError(f"The encoder {name} should return features of shape [batch, n], but returned {found}")
    return features.shape[1]


def _vector_layers(settings: ModelSettings, size: int, flattens: bool) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()] if flattens else []
    return [*layers, ObservationNormalizer(size)] if settings.normalize_obs is True else layers


def _image_layers(sizes: list[int], activation: str, channels: int, height: int, width: int) -> list[nn.Module]:
    """Three convolutions and a linear layer. A small image, such as a board, gets padded 3x3 kernels."""
    small = min(height, width) < _NATURE_MIN_SIDE
    layers: list[nn.Module] = [_ChannelsLast()]
    for pair, (kernel, stride) in zip(pairwise([channels, *sizes[:3]]), _NATURE, strict=True):
        if small:
            kernel, stride = 3, 2 if max(height, width) > 12 else 1
        padding = int(small)
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        convolution = nn.Conv2d(*pair, kernel, stride, padding)
        convolution.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        layers += [convolution, _ACTIVATIONS[activation]()]
    return [*layers, nn.Flatten(), *hidden_layers([sizes[2] * height * width, sizes[-1]], activation)]


class _ChannelsLast(nn.Module):
    """Puts images in the layout that convolutions are fastest in: once, rather than in both forward and backward.

    It is a layer, and not part of `network_input`, because `view` in a user's model may refuse this layout.
    """

    def forward(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last)


class _Parts(nn.Module):
    """For a Dict or Tuple: the features of each image, and then all other parts as one vector."""

    def __init__(self, settings: ModelSettings, shapes: list[list[int]]) -> None:
        super().__init__()
        images = [_image_layers(_PART_SIZES, settings.activation, *shape) for shape in shapes if len(shape) == 3]
        size = sum(math.prod(shape) for shape in shapes if len(shape) != 3)
        self.images = nn.ModuleList(nn.Sequential(*layers) for layers in images)
        is_normalized = size > 0 and settings.normalize_obs is True
        self.normalizer = ObservationNormalizer(size, _vector) if is_normalized else nn.Identity()
        self.width, self._has_vector = len(images) * _PART_SIZES[-1] + size, size > 0

    def forward(self, obs: Any) -> Tensor:
        images = [part for part in in_order(obs) if part.ndim == 4]
        features = [network(image) for network, image in zip(self.images, images, strict=True)]
        return torch.cat([*features, self.normalizer(_vector(obs))] if self._has_vector else features, 1)


def _vector(obs: Any) -> Tensor:
    return torch.cat([part.flatten(1) for part in in_order(obs) if part.ndim != 4], 1)
