"""TF32 on a GPU, and running the hidden layers of any model in bfloat16.

Autocast would also round a network's outputs, and values of 8 significant bits are too coarse for a TD error. So the
cast is made layer by layer. Weights stay float32, and so does whatever leaves a run of hidden layers.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_KEEP_THE_TYPE = (nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU, nn.Flatten, nn.MaxPool2d)
_WEIGHTED, _NEVER_LAST = (nn.Linear, nn.Conv2d), (nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU)
_NARROW = 32  # a linear layer with fewer inputs or outputs gains nothing, and those are likely the model's own


def cudnn_tf32(allowed: bool) -> AbstractContextManager[None]:
    """Allow or forbid TF32 in a GPU's convolutions and RNNs, for a block. Torch allows it by default."""
    cudnn: Any = torch.backends.cudnn
    return _tf32(allowed, cudnn, [cudnn.conv, cudnn.rnn])


def matmul_tf32() -> AbstractContextManager[None]:
    """Allow TF32 in a GPU's matrix products, for a block."""
    return _tf32(True, torch.backends.cuda.matmul, [torch.backends.cuda.matmul])


@contextmanager
def _tf32(allowed: bool, library: Any, operations: list[Any]) -> Iterator[None]:
    """Torch has an old flag for a library and a new one for each operation. Reading the old raises if they differ."""

    def assign(values: list[str]) -> None:
        if values != [each.fp32_precision for each in operations]:
            library.allow_tf32 = "tf32" in values
            for operation, value in zip(operations, values, strict=True):
                operation.fp32_precision = value

    before = [each.fp32_precision for each in operations]
    assign(["tf32" if allowed else "ieee"] * len(operations))
    try:
        yield
    finally:
        assign(before)


def cast_hidden_layers(model: nn.Module, bf16: bool) -> list[str]:
    """Have the hidden layers compute in bfloat16, or all layers in float32. Return the names of those cast."""
    names, cast = {layer: name for name, layer in model.named_modules()}, []
    for parent in model.modules():
        layers = list(parent) if type(parent) is nn.Sequential else list(parent.children())
        hidden = [
            bf16 and _can_be_cast(layer) and _is_hidden(parent, layer, layers[at + 1 :])
            for at, layer in enumerate(layers)
        ]
        for index, layer in enumerate(layers):
            if getattr(vars(layer).get("forward"), "func", None) is _in_bf16:
                del layer.forward
            if hidden[index] and "forward" not in vars(layer):
                later = (hidden[at] for at in range(index + 1, len(layers)) if type(layers[at]) not in _KEEP_THE_TYPE)
                feeds_another = type(parent) is nn.Sequential and next(later, False)
                layer.forward = partial(_in_bf16, layer, feeds_another)
                cast.append(names[layer])
    return cast


def _is_hidden(parent: nn.Module, layer: Any, later: list[nn.Module]) -> bool:
    """Whether `layer` is a hidden layer rather than an output, judged by the layers after it in its container."""
    if type(parent) is nn.Sequential:
        return any(isinstance(each, (*_WEIGHTED, *_NEVER_LAST)) for each in later)
    if isinstance(layer, nn.Conv2d):
        return any(isinstance(each, _WEIGHTED) for each in later)
    return any(isinstance(each, nn.Linear) and each.in_features == layer.out_features for each in later)


def _can_be_cast(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        return layer.padding_mode == "zeros"
    return type(layer) is nn.Linear and min(layer.weight.shape) >= _NARROW


def _in_bf16(layer: Any, feeds_another: bool, inputs: Tensor) -> Tensor:
    inputs, weight = inputs.to(torch.bfloat16), layer.weight.to(torch.bfloat16)
    bias = None if layer.bias is None else layer.bias.to(torch.bfloat16)
    if isinstance(layer, nn.Linear):
        outputs = functional.linear(inputs, weight, bias)
    else:
        outputs = functional.conv2d(inputs, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    return outputs if feeds_another else outputs.float()
