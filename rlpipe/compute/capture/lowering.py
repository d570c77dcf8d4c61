"""Lowering torch's common operations to C++. Whatever is not listed here stays a call to torch."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.loops import C_TYPES, Routine, accumulate, each_element, each_line
from rlpipe.compute.capture.recording import Call

Arguments = dict[str, Any]

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
# In the names of each operation's schema. `T` is the type that it computes in, and NaN must come out as NaN.
_POINTWISE: dict[str, str] = {
    **dict.fromkeys(["clone", "_to_copy"], "{self}"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **{name: f"{name}_({{self}})" for name in ("exp", "log", "sqrt", "tanh", "sigmoid")},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    "copy": "{src}",
    "fill": "{value}",
    "neg": "-{self}",
    "abs": "{self} < 0 ? -{self} : {self}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "{self} + {weight} * ({end} - {self})",
    "minimum": "({self} < {other}) | ({self} != {self}) ? {self} : {other}",
    "maximum": "({self} > {other}) | ({self} != {self}) ? {self} : {other}",
    "clamp": "clamp_({self}, {min}, {max})",
    "where": "{condition} != 0 ? {self} : {other}",
    "masked_fill": "{mask} != 0 ? {value} : {self}",
    "logical_and": "({self} != 0) & ({other} != 0)",
    "logical_not": "{self} == 0",
    "relu": "{self} < 0 ? T(0) : {self}",
    "elu": "{self} > 0 ? {scale} * {self} : {alpha} * {scale} * expm1_({self} * {input_scale})",
    "threshold_backward": "{self} <= {threshold} ? T(0) : {grad_output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "softplus": "{self} * {beta} > {threshold} ? {self} : log1p_(exp_({self} * {beta})) / {beta}",
    "softplus_backward": "{grad_output} * ({self} * {beta} > {threshold} ? T(1) : sigmoid_({self} * {beta}))",
}
_ELU_SLOPE = "{self_or_result} > 0 ? T(1) : {alpha} * {input_scale} * exp_({self_or_result} * {input_scale})"
# Those that hold only for one value of an argument.
_SPECIAL: list[tuple[str, str, Any, str]] = [
    ("pow", "exponent", 1, "{self}"),
    ("pow", "exponent", 2, "{self} * {self}"),
    ("elu_backward", "is_result", False, f"{{grad_output}} * {{scale}} * ({_ELU_SLOPE})"),
    ("huber_loss", "reduction", 0, "huber_({self} - {target}, {delta})"),
    ("huber_loss_backward", "reduction", 0, "{grad_output} * clamp_({self} - {target}, -{delta}, {delta})"),
]
# Arguments whose whole effect shows in the result's shape, type and strides.
_DESCRIPTIVE = {"self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def lower(call: Call) -> list[Routine] | None:
    """C++ routines that do what `call` did, or None if it has no lowering."""
    result = call.result
    if not isinstance(result, Tensor) or "out" in call.kwargs:
        return None
    if not all(each.dtype in C_TYPES and each.is_cpu and each.numel() for each in [result, *call.tensors]):
        return None
    given, name = call.named_arguments, call.name.removesuffix("_")
    if name in _COMPARISONS and result.dtype is not torch.bool:  # in place, so the result does not tell the type
        return None
    if name in _OTHERS:
        return _OTHERS[name](given, result)
    if name == "bitwise_not" and result.dtype is torch.bool:
        name = "logical_not"
    expression, settled = _POINTWISE.get(name), set(_DESCRIPTIVE)
    for special, argument, value, alternative in _SPECIAL:
        if special == name and isinstance(given.get(argument), int | float) and given[argument] == value:
            expression, settled = alternative, {argument, *settled}
    if expression is None:
        return None
    used = list(dict.fromkeys(re.findall(r"{(\w+)}", expression)))
    if name == "clamp" and result.is_floating_point():
        given |= {side: far for side, far in (("min", -math.inf), ("max", math.inf)) if given[side] is None}
    if any(given[each] is not None for each in given.keys() - settled - set(used)):
        return None
    return _pointwise(expression, {each: given.get(each) for each in used}, result)


def _pointwise(expression: str, operands: Arguments, result: Tensor) -> list[Routine] | None:
    if not all(isinstance(x, Tensor) or (isinstance(x, int | float) and not math.isnan(x)) for x in operands.values()):
        return None
    dtype = result.dtype
    if dtype is torch.bool and len(operands) > 2:
        return None
    if dtype is torch.bool and operands:  # a comparison, which computes in its operands' type
        first, *others = operands.values()
        dtype = torch.result_type(first, others[-1] if others else first)
    tensors, lines = [result], [f"typedef {C_TYPES[dtype]} T;"]
    for name, operand in operands.items():
        if isinstance(operand, Tensor):
            tensors.append(operand)
        value = f"{{{len(tensors) - 1}}}" if isinstance(operand, Tensor) else _literal(operand)
        lines.append(f"T {name}_ = {value};")
    value = expression.format(**{name: f"{name}_" for name in operands})
    lines.append(f"{{0}} = ({value}) != 0;" if result.dtype is torch.bool else f"{{0}} = {value};")
    return [each_element(" ".join(lines), tensors)]


def _literal(number: float) -> str:
    if isinstance(number, int):
        return f"{int(number)}LL"
    return repr(float(number)) if math.isfinite(number) else f"{'-' * (number < 0)}__builtin_inf()"


def _copy(into: Tensor, source: Tensor | float) -> list[Routine]:
    return _pointwise("{source}", {"source": source}, into) or []


def _floats(*tensors: Tensor) -> bool:
    return all(tensor.dtype is torch.float32 for tensor in tensors)


def _sum(given: Arguments, result: Tensor, mean: bool = False) -> list[Routine] | None:
    source = given["self"]
    if not _floats(source, result):
        return None
    dims = [dim % max(1, source.ndim) for dim in given.get("dim") or range(source.ndim)]
    kept = result.view([1 if dim in dims else size for dim, size in enumerate(source.shape)])
    routines = [*_copy(result, 0), accumulate("{0}", kept, source)]
    return [*routines, each_element(f"{{0}} /= {source.numel() // result.numel()};", [result])] if mean else routines


def _dot(given: Arguments, result: Tensor) -> list[Routine] | None:
    pair = given["self"], given["tensor"]
    return [*_copy(result, 0), accumulate("{0} * {1}", result, *pair)] if _floats(result) else None


def _product(given: Arguments, result: Tensor) -> list[Routine] | None:
    """A matrix product: by product.hpp where the processor and the shape suit that, and else by torch's own BLAS."""
    adds = "mat1" in given
    left, right = given["mat1" if adds else "self"], given["mat2"]
    layouts = _layout(right), _layout(left)
    scaled = (given.get("alpha", 1), given.get("beta", 1)) != (1, 1)
    if None in layouts or scaled or not _floats(left, right, result) or not result.is_contiguous():
        return None
    (rows, columns), depth = result.shape, left.shape[1]
    bias = given["self"] if adds else result
    is_row = not adds or (bias.shape == (columns,) and bias.is_contiguous() and _floats(bias))
    tiles = is_row and (rows >= 8 or right.stride(1) == 1) and torch.get_num_threads() <= 2  # or packing would not pay
    in_halves = tiles and rows % 2 == 0 and max(rows * columns, rows * depth) >= 2**15
    rows //= 1 + in_halves
    blas = f"gemm_({columns}, {rows}, {depth}, t1, {layouts[0]}, t2, {layouts[1]}, {int(adds)}, t0);"  # column-major
    if not tiles:
        return [*(_copy(result, bias) if adds else []), Routine(blas, [result, right, left])]
    a, b = (f"{matrix.stride(0)}, {matrix.stride(1)}" for matrix in (left, right))
    lines = [
        f"t0 += half * {rows * columns}; t2 += half * {rows * left.stride(0)};",
        "#ifdef HAS_TILES",
        f"tiled<{rows}, {columns}>({depth}, {{t2, {a}}}, {{t1, {b}}}, {'t3' if adds else 'nullptr'}, t0);",
        "#else",
        f"for (long i = 0; i < {rows * columns * adds}; i++) t0[i] = t3[i % {columns}];",
        blas,
        "#endif",
    ]
    return [Routine("\n".join(lines), [result, right, left, bias], in_halves)]


def _layout(matrix: Tensor) -> str | None:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return f"'N', {max(down, columns)}"
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return f"'T', {max(across, rows)}"
    return None


def _cat(given: Arguments, result: Tensor, stacks: bool = False) -> list[Routine]:
    parts, dim = given["tensors"], given["dim"]
    places = result.unbind(dim) if stacks else result.split([part.shape[dim] for part in parts], dim)
    return [routine for place, part in zip(places, parts, strict=True) for routine in _copy(place, part)]


def _slice_backward(given: Arguments, result: Tensor) -> list[Routine]:
    place = torch.ops.aten.slice(result, given["dim"], given["start"], given["end"], given["step"])
    return [*_copy(result, 0), *_copy(place, given["grad_output"])]


def _lines(statement: str, *names: str) -> Callable[[Arguments, Tensor], list[Routine] | None]:
    """An operation along `dim`, whose statement has the result as `{0}` and then the named float arguments."""

    def lowered(given: Arguments, result: Tensor) -> list[Routine] | None:
        tensors, dim = [given[name] for name in names], given["dim"]
        if dim is None or not _floats(*tensors) or not tensors[0].ndim:
            return None
        place = result if result.ndim == tensors[0].ndim else result.unsqueeze(dim)
        return [each_line(f"const long n = {tensors[0].shape[dim]}; {statement}", dim, [place, *tensors])]

    return lowered


def _indexed(table: Tensor, given: Arguments, values: Tensor, statement: str) -> list[Routine] | None:
    """`statement` joins `{0}(at)`, the entry of `table` that each index names, and `{1}(k)`, that index's value."""
    index, dim = given["index"], given["dim"]
    if not index.ndim or not table.ndim or values.shape != index.shape:
        return None
    if table.select(dim, 0).shape != index.select(dim, 0).shape:
        return None
    checked = f"long long at = {{2}}(k); if (at < 0 || at >= {table.shape[dim]}) return 1;"
    loop = f"for (long k = 0; k < {index.shape[dim]}; k++) {{{{ {checked} {statement} }}}}"
    return [each_line(loop, dim, [table, values, index])]


def _scatter_add(given: Arguments, result: Tensor) -> list[Routine] | None:
    additions = _indexed(result, given, given["src"], "{0}(at) += {1}(k);") if _floats(result) else None
    return [*_copy(result, given["self"]), *additions] if additions else None


_ALL = "for (long k = 0; k < n; k++)"
_OTHERS: dict[str, Callable[[Arguments, Tensor], list[Routine] | None]] = {
    "sum": _sum,
    "mean": lambda given, result: _sum(given, result, mean=True),
    "dot": _dot,
    "mm": _product,
    "addmm": _product,
    "cat": _cat,
    "stack": lambda given, result: _cat(given, result, stacks=True),
    "slice_backward": _slice_backward,
    "gather": lambda given, result: _indexed(given["self"], given, result, "{1}(k) = {0}(at);"),
    "scatter_add": _scatter_add,
    "argmax": _lines(
        f"long at = 0; {_ALL} if ({{1}}(at) == {{1}}(at) && !({{1}}(k) <= {{1}}(at))) at = k; {{0}}(0) = at;",
        "self",
    ),
    "_log_softmax": _lines(
        f"float top = {{1}}(0), sum = 0; {_ALL} top = {{1}}(k) > top ? {{1}}(k) : top; "
        f"{_ALL} sum += exp_({{1}}(k) - top); sum = log_(sum); {_ALL} {{0}}(k) = {{1}}(k) - top - sum;",
        "self",
    ),
    "_log_softmax_backward_data": _lines(
        f"float sum = 0; {_ALL} sum += {{1}}(k); {_ALL} {{0}}(k) = {{1}}(k) - exp_({{2}}(k)) * sum;",
        "grad_output",
        "output",
    ),
}
