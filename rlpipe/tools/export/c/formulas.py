"""The C expressions of ATen's elementwise operations and reductions.

`$x` is the first argument, the others have the names of ATen's schema, and `$f` is the suffix of a math function.
An option that is not at its default is part of the key. Each formula passes a NaN on, as torch does.
"""

_FUNCTIONS = "acos asin atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 sin sinh sqrt tan tanh trunc"
_REMAINDER = "fmod$f($x, $other) + (fmod$f($x, $other) != 0 && ($x < 0) != ($other < 0) ? $other : 0)"
_FLOOR_DIVISION = f"rint$f(($x - ({_REMAINDER})) / $other)"

ELEMENTWISE = {
    **{name: f"{name}$f($x)" for name in _FUNCTIONS.split()},
    "abs": "fabs$f($x)",
    "add": "$x + $alpha * $other",
    "addcdiv": "$x + $value * $tensor1 / $tensor2",
    "addcmul": "$x + $value * $tensor1 * $tensor2",
    "atan2": "atan2$f($x, $other)",
    "bitwise_and": "$x & $other",
    "bitwise_or": "$x | $other",
    "bitwise_xor": "$x ^ $other",
    "celu": "$x > 0 ? $x : $alpha * expm1$f($x / $alpha)",
    "clamp": "$x > $max || $min > $max ? $max : $x < $min ? $min : $x",
    "clamp_max": "$x > $max ? $max : $x",
    "clamp_min": "$x < $min ? $min : $x",
    "div": "$x / $other",
    "div with rounding_mode=floor": _FLOOR_DIVISION,
    "div with rounding_mode=trunc": "trunc$f($x / $other)",
    "elu": "$scale * ($x > 0 ? $x : $alpha * expm1$f($x * $input_scale))",
    "floor_divide": _FLOOR_DIVISION,
    "fmod": "fmod$f($x, $other)",
    "gelu": "$x / 2 * (1 + erf$f($x * 0.70710678118654752$f))",
    "gelu with approximate=tanh": "$x / 2 * (1 + tanh$f(0.79788456080286536$f * ($x + 0.044715$f * $x * $x * $x)))",
    "hardsigmoid": "$x < -3 ? 0 : $x > 3 ? 1 : ($x + 3) / 6",
    "hardswish": "$x < -3 ? 0 : $x > 3 ? $x : $x * ($x + 3) / 6",
    "hardtanh": "$x < $min_val ? $min_val : $x > $max_val ? $max_val : $x",
    "leaky_relu": "$x > 0 ? $x : $x * $negative_slope",
    "lerp": "$x + $weight * ($end - $x)",
    "log_sigmoid_forward": "($x < 0 ? $x : 0) - log1p$f(exp$f(-fabs$f($x)))",
    "masked_fill": "$mask != 0 ? $value : $x",
    "maximum": "$x > $other || isnan((float)$x) ? $x : $other",
    "minimum": "$x < $other || isnan((float)$x) ? $x : $other",
    "mish": "$x * tanh$f(log1p$f(exp$f($x)))",
    "mul": "$x * $other",
    "neg": "-$x",
    "pow": "pow$f($x, $exponent)",
    "_prelu_kernel": "$x > 0 ? $x : $x * $weight",
    "reciprocal": "1 / $x",
    "relu": "$x < 0 ? 0 : $x",
    "remainder": _REMAINDER,
    "round": "rint$f($x)",
    "rsqrt": "1 / sqrt$f($x)",
    "rsub": "$other - $alpha * $x",
    "sigmoid": "1 / (1 + exp$f(-$x))",
    "sign": "($x > 0) - ($x < 0)",
    "silu": "$x / (1 + exp$f(-$x))",
    "softplus": "$x * $beta > $threshold ? $x : log1p$f(exp$f($x * $beta)) / $beta",
    "sub": "$x - $alpha * $other",
    "threshold": "$x <= $threshold ? $value : $x",
    "where": "$condition != 0 ? $x : $other",
}

PREDICATES = {
    "eq": "$x == $other",
    "ge": "$x >= $other",
    "gt": "$x > $other",
    "isnan": "isnan((float)$x) != 0",
    "le": "$x <= $other",
    "logical_and": "$x != 0 && $other != 0",
    "logical_not": "$x == 0",
    "logical_or": "$x != 0 || $other != 0",
    "lt": "$x < $other",
    "ne": "$x != $other",
}
"""These are computed in the type of their arguments, and not in that of their result."""

REDUCTIONS = {
    "all": (1, "$v = $v && $x != 0;", "$v"),
    "any": (0, "$v = $v || $x != 0;", "$v"),
    "mean": (0, "$v += $x;", "$v / $count"),
    "prod": (1, "$v *= $x;", "$v"),
    "sum": (0, "$v += $x;", "$v"),
}
"""The first value of `$v`, the statement for each of the `$count` elements, and the result."""
