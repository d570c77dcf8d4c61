"""The steps of those ATen operations that are not elementwise.

A rule takes the program, the operation's first result, and those of its arguments that the rule supports, by their
names in ATen's schema. The first is called `x`. It raises `NoCForm` with any option that it lacks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlpipe.tools.export.c.formulas import REDUCTIONS
from rlpipe.tools.export.c.steps import NoCForm, Program, Status

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [each % x.ndim for each in dims] if x.ndim else []


def _reduced_shape(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _reduction(name: str, program: Program, out: Tensor, x: Tensor, dim: Dims = None) -> None:
    axes, (start, update, result) = _axes(x, dim), REDUCTIONS[name]
    count = math.prod(x.shape[axis] for axis in axes)
    program.reduce(out.view(_reduced_shape(x, axes)), axes, update, result, x=x, start=start, count=count)


def _extreme(sign: str, program: Program, out: Tensor, x: Tensor, dim: Dims = None) -> None:
    """The maximum if `sign` is `>`, or else the minimum."""
    axes, update = _axes(x, dim), f"if ($x {sign} $v || isnan((float)$x)) $v = $x;"
    program.reduce(out.view(_reduced_shape(x, axes)), axes, update, x=x, start=_worst(sign, x.dtype))


def _extreme_index(sign: str, program: Program, out: Tensor, x: Tensor, dim: int | None = None) -> None:
    """The index of the first `_extreme`. A NaN is a fault, since its index might be an action that is masked out."""
    if dim is None or not x.ndim:
        raise NoCForm("no dim")
    axes = _axes(x, dim)
    code = [
        f"$each if (isnan((float)$x)) return {Status.BAD_RESULT};",
        "$v = $start;",
        "n = 0;",
        f"$each if ($x {sign} $v) {{ $v = $x; n = i{axes[0]}; }}",
        "$out = n;",
    ]
    program.add(code, out.view(_reduced_shape(x, axes)), x.dtype, {"x": x, "start": _worst(sign, x.dtype)}, axes)


def _worst(sign: str, dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf if sign == ">" else math.inf
    if dtype == torch.bool:
        return sign == "<"
    return torch.iinfo(dtype).min if sign == ">" else torch.iinfo(dtype).max


def _norm(program: Program, out: Tensor, x: Tensor, ord: float, dim: Dims) -> None:
    if not 0 < ord < math.inf:
        raise NoCForm(f"ord={ord}")
    axes, update = _axes(x, dim), "$v += pow$f(fabs$f($x), $power);"
    program.reduce(out.view(_reduced_shape(x, axes)), axes, update, "pow$f($v, 1 / $power)", x=x, power=ord)


def _variance(result: str, program: Program, out: Tensor, x: Tensor, dim: Dims, correction: float | None) -> Tensor:
    """Store `result`, in which `$v / $count` is the variance. Return the mean."""
    axes = _axes(x, dim)
    mean = x.new_empty(_reduced_shape(x, axes))
    _reduction("mean", program, mean, x, axes)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    update = "$v += ($x - $mean) * ($x - $mean);"
    program.reduce(out.view(mean.shape), axes, update, result, x=x, mean=mean, count=count)
    return mean


def _softmax(formula: str, program: Program, out: Tensor, x: Tensor, dim: int) -> None:
    axes = _axes(x, dim)
    top, total = (x.new_empty(_reduced_shape(x, axes)) for _ in range(2))
    _extreme(">", program, top, x, axes)
    program.reduce(total, axes, "$v += exp$f($x - $top);", x=x, top=top)
    program.assign(out, formula, x=x, top=top, total=total)


def _product(program: Program, out: Tensor, x: Tensor, mat2: Tensor, bias: Any = 0) -> None:
    rows, columns = x[..., :, None, :], mat2.mT[..., None, :, :]
    program.reduce(out[..., None], [out.ndim], "$v += $a * $b;", "$v + $bias", a=rows, b=columns, bias=bias)


def _standardize(program: Program, out: Tensor, x: Tensor, moments: Any, weight: Any, bias: Any, eps: float) -> None:
    (mean, var), formula = moments, "($x - $mean) / sqrt$f($var + $eps) * $weight + $bias"
    weight, bias = 1 if weight is None else weight, 0 if bias is None else bias
    program.assign(out, formula, x=x, mean=mean, var=var, weight=weight, bias=bias, eps=eps)


def _moments(program: Program, x: Tensor, first_axis: int) -> tuple[Tensor, Tensor]:
    axes = range(first_axis, x.ndim)
    var = x.new_empty(_reduced_shape(x, axes))
    return _variance("$v / $count", program, var, x, axes, 0), var


def _by_channel(values: Tensor | None, x: Tensor, *shape: int) -> Tensor | None:
    """View a value for each channel of `x` in `shape`, followed by an axis for each of the spatial ones."""
    return None if values is None else values.view(*shape, *[1] * (x.ndim - 2))


def _layer_norm(
    program: Program, out: Tensor, x: Tensor, normalized_shape: list[int], weight: Any, bias: Any, eps: float
) -> None:
    _standardize(program, out, x, _moments(program, x, x.ndim - len(normalized_shape)), weight, bias, eps)


def _group_norm(program: Program, out: Tensor, x: Tensor, weight: Any, bias: Any, group: int, eps: float) -> None:
    weight, bias = (_by_channel(each, x, group, -1) for each in (weight, bias))
    out, x = (each.unflatten(1, (group, -1)) for each in (out, x))
    _standardize(program, out, x, _moments(program, x, 2), weight, bias, eps)


def _batch_norm(
    program: Program,
    out: Tensor,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    eps: float,
) -> None:
    if training:
        raise NoCForm("training=True")
    mean, var, weight, bias = (_by_channel(each, x, -1) for each in (running_mean, running_var, weight, bias))
    _standardize(program, out, x, (mean, var), weight, bias, eps)


def _pad(program: Program, out: Tensor, x: Tensor, pad: Sequence[int], value: float) -> None:
    if min(pad, default=0) < 0:
        raise NoCForm("a negative pad")
    program.copy(out, value)
    for index, before in enumerate(pad[::2], 1):
        out = out.narrow(-index, before, x.shape[-index])
    program.copy(out, x)


def _windows(program: Program, x: Tensor, kernel: Sequence[int], fill: float, *options: Sequence[int]) -> Tensor:
    """The sliding windows on the last axes of `x`, as further axes. `options` are the stride, padding and dilation."""
    rank = len(kernel)
    stride, padding, dilation = (list(each) * (rank // len(each)) for each in options)
    if any(padding):
        sizes = [size + 2 * margin for size, margin in zip(x.shape[-rank:], padding, strict=True)]
        padded = x.new_empty(*x.shape[:-rank], *sizes)
        _pad(program, padded, x, [margin for margin in reversed(padding) for _ in range(2)], fill)
        x = padded
    for size, step, gap in zip(kernel, stride, dilation, strict=True):
        x = x.unfold(-rank, (size - 1) * gap + 1, step)[..., ::gap]
    return x


def _convolution(
    program: Program,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
) -> None:
    """The axes are the batch, the group, its outputs, the positions, its inputs and the kernel."""
    if transposed:
        raise NoCForm("transposed=True")
    rank = x.ndim - 2
    windows = _windows(program, x, weight.shape[2:], 0, stride, padding, dilation)
    windows = windows.unflatten(1, (groups, 1, -1)).movedim(3, 3 + rank)
    kernels = weight.view(groups, -1, *[1] * rank, *weight.shape[1:])
    offset = 0 if bias is None else bias.view(groups, -1, *[1] * (2 * rank + 1))
    out = out.unflatten(1, (groups, -1))[(..., *[None] * (rank + 1))]
    axes = range(3 + rank, out.ndim)
    program.reduce(out, axes, "$v += $a * $b;", "$v + $bias", a=windows, b=kernels, bias=offset)


def _max_pool(
    program: Program, out: Tensor, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> None:
    kernel = kernel_size * (2 // len(kernel_size))
    _extreme(">", program, out, _windows(program, x, kernel, -math.inf, stride or kernel, padding, dilation), (-2, -1))


def _average_pool(program: Program, out: Tensor, x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> None:
    kernel = kernel_size * (2 // len(kernel_size))
    _reduction("mean", program, out, _windows(program, x, kernel, 0, stride or kernel, padding, [1]), (-2, -1))


def _cat(program: Program, out: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
    tensors = [each for each in tensors if each.numel()]
    for part, source in zip(out.split([each.shape[dim] for each in tensors], dim), tensors, strict=True):
        program.copy(part, source)


def _repeat(program: Program, out: Tensor, x: Tensor, repeats: list[int]) -> None:
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    copies = out.view([each for pair in zip(repeats, sizes, strict=True) for each in pair])
    program.copy(copies, x.view([each for size in sizes for each in (1, size)]))


def _index(program: Program, out: Tensor, x: Tensor, indices: Sequence[Tensor | None], wraps: bool = True) -> None:
    """As in NumPy, the indices' shape replaces the axes that they index, or comes first if those are apart."""
    chosen = {axis: index for axis, index in enumerate(indices) if index is not None}
    first = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    rank = max(index.ndim for index in chosen.values())
    table = x.movedim(tuple(chosen), tuple(range(-len(chosen), 0)))[(*[slice(None)] * first, *[None] * rank)]
    following = (..., *[None] * (out.ndim - first - rank))
    program.look_up(out, table, [index[following] for index in chosen.values()], wraps)


def _gather(program: Program, out: Tensor, x: Tensor, dim: int, index: Tensor) -> None:
    table = x[..., None].transpose(dim % x.ndim, -1)
    program.look_up(out, table[tuple(map(slice, index.shape))], [index])


RULES: dict[str, Callable[..., object]] = {
    **{name: partial(_reduction, name) for name in REDUCTIONS},
    "_log_softmax": partial(_softmax, "$x - $top - log$f($total)"),
    "_safe_softmax": partial(_softmax, "$top == -INFINITY ? 0 : exp$f($x - $top) / $total"),
    "_softmax": partial(_softmax, "exp$f($x - $top) / $total"),
    "_to_copy": lambda program, out, x: program.copy(out, x),
    "addmm": lambda program, out, x, mat1, mat2: _product(program, out, mat1, mat2, x[..., None]),
    "amax": partial(_extreme, ">"),
    "amin": partial(_extreme, "<"),
    "argmax": partial(_extreme_index, ">"),
    "argmin": partial(_extreme_index, "<"),
    "avg_pool2d": _average_pool,
    "baddbmm": lambda program, out, x, batch1, batch2: _product(program, out, batch1, batch2, x[..., None]),
    "bitwise_not": lambda program, out, x: program.assign(out, "!$x" if x.dtype == torch.bool else "~$x", x=x),
    "bmm": _product,
    "cat": _cat,
    "clone": lambda program, out, x: program.copy(out, x),
    "constant_pad_nd": _pad,
    "convolution": _convolution,
    "copy": lambda program, out, x, src: program.copy(out, src),
    "embedding": lambda program, out, weight, indices: _index(program, out, weight, [indices], wraps=False),
    "fill": lambda program, out, x, value: program.copy(out, value),
    "gather": _gather,
    "index": _index,
    "index_select": lambda program, out, x, dim, index: _index(
        program, out, x, [*[None] * (dim % x.ndim), index.view(-1)], wraps=False
    ),
    "linalg_vector_norm": _norm,
    "max": partial(_extreme, ">"),
    "max_pool2d_with_indices": _max_pool,
    "min": partial(_extreme, "<"),
    "mm": _product,
    "mv": lambda program, out, x, vec: _product(program, out[:, None], x, vec[:, None]),
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    "repeat": _repeat,
    "stack": lambda program, out, tensors, dim: _cat(program, out, [x.unsqueeze(dim) for x in tensors], dim),
    "std": partial(_variance, "sqrt$f($v / $count)"),
    "var": partial(_variance, "$v / $count"),
    "zero": lambda program, out, x: program.copy(out, 0),
}

SECOND_RESULTS = {"max": RULES["argmax"], "min": RULES["argmin"]}
"""The rules for the second result of an operation."""
