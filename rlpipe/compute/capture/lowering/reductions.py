"""Lowering sums, extremes and the other operations that run along a dimension."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.lowering.loops import (
    C_TYPES,
    Arguments,
    Lowering,
    Routine,
    accumulate,
    are_floats,
    each_element,
    each_line,
    in_sequence,
)
from rlpipe.compute.capture.lowering.pointwise import copy

_ALL = "for (long k = 0; k < n; k++)"
_TOP = f"float top = {{1}}(0), sum = 0; {_ALL} top = {{1}}(k) > top ? {{1}}(k) : top;"


def _dims(given: Arguments) -> list[int]:
    source, dims = given["self"], given.get("dim")
    listed = [dims] if isinstance(dims, int) else dims or range(source.ndim)
    return [dim % max(1, source.ndim) for dim in listed]


def _kept(given: Arguments, result: Tensor) -> Tensor:
    """The result, with a size of 1 in each dimension that was reduced."""
    return result.view([1 if dim in _dims(given) else size for dim, size in enumerate(given["self"].shape)])


def _total(term: str, given: Arguments, result: Tensor) -> list[Routine] | None:
    if result.dtype is torch.bool:
        return None
    return [*copy(result, 0), accumulate(term.replace("T", C_TYPES[result.dtype]), _kept(given, result), given["self"])]


_sum = partial(_total, "(T){0}")


def _mean(given: Arguments, result: Tensor) -> list[Routine]:
    divide = each_element(f"{{0}} = {{1}} / {given['self'].numel() // result.numel()};", [result, result])
    return [*(_sum(given, result) or []), divide]


def _norm(given: Arguments, result: Tensor) -> list[Routine] | None:
    squares = _total("(T){0} * {0}", given, result) if given["ord"] == 2 else None
    return [*squares, each_element("{0} = sqrt_({1});", [result, result])] if squares else None


def _dot(given: Arguments, result: Tensor) -> list[Routine] | None:
    pair = given["self"], given["tensor"]
    return [*copy(result, 0), accumulate("{0} * {1}", result, *pair)] if are_floats(result) else None


def _any_or_all(start: bool, sign: str, given: Arguments, result: Tensor) -> list[Routine] | None:
    if given.get("dim") in ([], ()):  # which, unlike for a sum, reduces nothing
        return None
    return [*copy(result, start), in_sequence(f"{{1}} {sign}= {{0}} != 0;", [given["self"], _kept(given, result)])]


def _extreme(sign: str, given: Arguments, result: Any) -> list[Routine] | None:
    """The least or the greatest value, and for `min(dim)` and `max(dim)` its index too. NaN beats every number."""
    source = given["self"]
    if not isinstance(result, Tensor):
        values, indices = result
        return _along(f"{_search(sign)} {{0}}(0) = at; {{2}}(0) = {{1}}(at);", given, indices, source, values)
    first = source[tuple(slice(1) if dim in _dims(given) else slice(None) for dim in range(source.ndim))]
    kept = _kept(given, result)
    return [
        *copy(kept, first),
        in_sequence(f"if ({{0}} {sign} {{1}} || {{0}} != {{0}}) {{1}} = {{0}};", [source, kept]),
    ]


def _search(sign: str) -> str:
    is_better = f"{{1}}(k) {sign} {{1}}(at) || ({{1}}(k) != {{1}}(k) && {{1}}(at) == {{1}}(at))"
    return f"long at = 0; {_ALL} if ({is_better}) at = k;"


def _along(statement: str, given: Arguments, result: Tensor, *tensors: Tensor) -> list[Routine] | None:
    """Run `statement` on each line of `n` elements along `dim`. It has the result as `{0}`, and then `tensors`."""
    dim, source = given["dim"], tensors[0]
    if dim is None or not source.ndim:
        return None
    lines = [each if each.ndim == source.ndim else each.unsqueeze(dim) for each in (result, *tensors)]
    return [each_line(f"const long n = {source.shape[dim]}; {statement}", dim, lines)]


def _lines(statement: str, *names: str, takes: Callable[..., bool] = lambda *tensors: True) -> Lowering:
    """The lowering of an operation along `dim` of the named arguments, where `takes` those."""

    def lowered(given: Arguments, result: Tensor) -> list[Routine] | None:
        tensors = [given[name] for name in names]
        return _along(statement, given, result, *tensors) if takes(result, *tensors) else None

    return lowered


REDUCTIONS: dict[str, Lowering] = {
    "sum": _sum,
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "dot": _dot,
    "any": partial(_any_or_all, False, "|"),
    "all": partial(_any_or_all, True, "&"),
    **dict.fromkeys(["max", "amax"], partial(_extreme, ">")),
    **dict.fromkeys(["min", "amin"], partial(_extreme, "<")),
    "argmax": _lines(f"{_search('>')} {{0}}(0) = at;", "self"),
    "argmin": _lines(f"{_search('<')} {{0}}(0) = at;", "self"),
    "cumsum": _lines(
        f"{{0}}(0) = {{1}}(0); {_ALL} if (k) {{0}}(k) = {{0}}(k - 1) + {{1}}(k);",
        "self",
        takes=lambda result, source: result.dtype is not torch.bool and torch.can_cast(source.dtype, result.dtype),
    ),
    "_softmax": _lines(
        f"{_TOP} {_ALL} sum += {{0}}(k) = exp_({{1}}(k) - top); {_ALL} {{0}}(k) /= sum;", "self", takes=are_floats
    ),
    "_log_softmax": _lines(
        f"{_TOP} {_ALL} sum += exp_({{1}}(k) - top); sum = log_(sum); {_ALL} {{0}}(k) = {{1}}(k) - top - sum;",
        "self",
        takes=are_floats,
    ),
    "_log_softmax_backward_data": _lines(
        f"float sum = 0; {_ALL} sum += {{1}}(k); {_ALL} {{0}}(k) = {{1}}(k) - exp_({{2}}(k)) * sum;",
        "grad_output",
        "output",
        takes=are_floats,
    ),
}
