"""Lowering the operations that work on each element by itself."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.lowering.loops import C_TYPES, Arguments, Routine, each_element, in_sequence

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BIT_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_FUNCTIONS = "exp expm1 log log1p sqrt tanh sigmoid sin cos tan asin acos atan erf floor ceil round trunc"
_LEAST = "({self} < OTHER) | ({self} != {self}) ? {self} : OTHER"
_MOST = _LEAST.replace("<", ">")
_NORMAL_CDF = "(1 + erf_({self} * T(0.7071067811865476))) / 2"
# In the names of each operation's schema. `T` is the type that it computes in, and NaN must come out as NaN.
EXPRESSIONS: dict[str, str] = {
    **dict.fromkeys(["clone", "_to_copy"], "{self}"),
    **dict.fromkeys(["zero", "zeros", "zeros_like", "new_zeros"], "0"),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], "1"),
    **dict.fromkeys(["full", "full_like", "new_full"], "{fill_value}"),
    **{name: f"{name}_({{self}})" for name in _FUNCTIONS.split()},
    **{name: f"{name}_({{self}}, {{other}})" for name in ("atan2", "fmod", "remainder", "floor_divide")},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    **{f"bitwise_{name}": f"{{self}} {sign} {{other}}" for name, sign in _BIT_OPERATORS.items()},
    **{f"logical_{name}": f"({{self}} != 0) {sign} ({{other}} != 0)" for name, sign in _BIT_OPERATORS.items()},
    "logical_not": "{self} == 0",
    "bitwise_not": "~{self}",
    "isnan": "{self} != {self}",
    "copy": "{src}",
    "fill": "{value}",
    "neg": "-{self}",
    "abs": "{self} <= 0 ? 0 - {self} : {self}",
    **dict.fromkeys(["sign", "sgn"], "({self} > 0) - ({self} < 0)"),
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "mul_({self}, {other})",
    "div": "{self} / {other}",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt_({self})",
    "pow": "pow_({self}, {exponent})",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "lerp": "lerp_({self}, {end}, {weight})",
    "minimum": _LEAST.replace("OTHER", "{other}"),
    "maximum": _MOST.replace("OTHER", "{other}"),
    "clamp_max": _LEAST.replace("OTHER", "{max}"),
    "clamp_min": _MOST.replace("OTHER", "{min}"),
    "clamp": "clamp_({self}, {min}, {max})",
    "where": "{condition} != 0 ? {self} : {other}",
    "masked_fill": "{mask} != 0 ? {value} : {self}",
    "relu": "{self} < 0 ? T(0) : {self}",
    "elu": "{self} > 0 ? {scale} * {self} : {alpha} * {scale} * expm1_({self} * {input_scale})",
    "silu": "{self} * sigmoid_({self})",
    "softplus": "{self} * {beta} > {threshold} ? {self} : log1p_(exp_({self} * {beta})) / {beta}",
    "threshold_backward": "{self} <= {threshold} ? T(0) : {grad_output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "silu_backward": "{grad_output} * sigmoid_({self}) * (1 + {self} * (1 - sigmoid_({self})))",
    "softplus_backward": "{grad_output} * ({self} * {beta} > {threshold} ? T(1) : sigmoid_({self} * {beta}))",
}
_ELU_SLOPE = "{self_or_result} > 0 ? T(1) : {alpha} * {input_scale} * exp_({self_or_result} * {input_scale})"
# Those that hold only for one value of an argument.
_SPECIAL: list[tuple[str, str, Any, str]] = [
    ("pow", "exponent", 1, "{self}"),
    ("pow", "exponent", 2, "mul_({self}, {self})"),
    ("pow", "exponent", 3, "{self} * {self} * {self}"),
    ("div", "rounding_mode", "floor", EXPRESSIONS["floor_divide"]),
    ("gelu", "approximate", "none", f"{{self}} * {_NORMAL_CDF}"),
    ("elu_backward", "is_result", False, f"{{grad_output}} * {{scale}} * ({_ELU_SLOPE})"),
    ("huber_loss", "reduction", 0, "huber_({self} - {target}, {delta})"),
    ("huber_loss_backward", "reduction", 0, "{grad_output} * clamp_({self} - {target}, -{delta}, {delta})"),
]
# Arguments whose whole effect shows in the result's shape, type and strides.
_DESCRIPTIVE = {"self", "size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_DIVISIONS = ("div", "fmod", "remainder", "floor_divide")
# Whole numbers wrap around in these, as in a hash. C++ promises that only for unsigned types.
_WRAPPING = ("add", "sub", "rsub", "mul", "neg", "pow", "addcmul")
_UNSIGNED = {torch.int64: "unsigned long long", torch.int32: "unsigned"}


def pointwise(name: str, given: Arguments, result: Any) -> list[Routine] | None:
    """The routines of an operation, by its name without a trailing underscore."""
    if not isinstance(result, Tensor):
        return None
    is_predicate = name in _COMPARISONS or name.startswith("logical_")
    if is_predicate and result.dtype is not torch.bool:  # in place, so the result does not tell the type
        return None
    if name == "bitwise_not" and result.dtype is torch.bool:
        name = "logical_not"
    if name == "clamp" and (given["min"] is None or given["max"] is None):
        name = "clamp_max" if given["min"] is None else "clamp_min"
    expression, settled = EXPRESSIONS.get(name), set(_DESCRIPTIVE)
    for special, argument, value, alternative in _SPECIAL:
        if special == name and isinstance(given.get(argument), int | float | str) and given[argument] == value:
            expression, settled = alternative, {argument, *settled}
    if expression is None or (expression.startswith("pow_") and not result.is_floating_point()):
        return None
    used = list(dict.fromkeys(re.findall(r"{(\w+)}", expression)))
    if any(given[each] is not None for each in given.keys() - settled - set(used)):
        return None
    routines = _assign(expression, {each: given.get(each) for each in used}, result, wraps=name in _WRAPPING)
    if routines and name in _DIVISIONS and not result.is_floating_point() and isinstance(given["other"], Tensor):
        return [in_sequence("if ({0} == 0) return 1;", [given["other"]]), *routines]  # or the process would crash
    return routines


def copy(into: Tensor, source: Tensor | float) -> list[Routine]:
    return _assign("{source}", {"source": source}, into) or []


def literal(number: float) -> str:
    if isinstance(number, int):
        return f"{int(number)}LL"
    if math.isnan(number):
        return '__builtin_nan("")'
    return repr(float(number)) if math.isfinite(number) else f"{'-' * (number < 0)}__builtin_inf()"


def _assign(expression: str, operands: Arguments, result: Tensor, wraps: bool = False) -> list[Routine] | None:
    if not all(isinstance(each, Tensor | int | float) for each in operands.values()):
        return None
    dtype = result.dtype
    if dtype is torch.bool and operands:  # such as a comparison, which computes in its operands' type
        values = [value for name, value in operands.items() if name not in ("condition", "mask", "alpha")]
        if len(values) > 2:
            return None
        dtype = torch.result_type(values[0], values[-1])
    kind = _UNSIGNED[dtype] if wraps and dtype in _UNSIGNED else C_TYPES[dtype]
    tensors, lines = [result], [f"typedef {kind} T;"]
    for name, operand in operands.items():
        if isinstance(operand, Tensor):
            tensors.append(operand)
        value = f"{{{len(tensors) - 1}}}" if isinstance(operand, Tensor) else literal(operand)
        lines.append(f"T {name}_ = {value};")
    value = expression.format(**{name: f"{name}_" for name in operands})
    lines.append(f"{{0}} = ({value}) != 0;" if result.dtype is torch.bool else f"{{0}} = {value};")
    return [each_element(" ".join(lines), tensors)]
