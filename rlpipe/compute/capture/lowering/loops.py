"""C++ loops over strided tensors whose shapes are known."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "long long",
    torch.int32: "int",
    torch.int16: "short",
    torch.uint8: "unsigned char",
    torch.bool: "unsigned char",
}
_WORTH_HALVING = 2**15  # elements


class Routine(NamedTuple):
    """Statements, in which `t0`, `t1`, ... point to the first element of each tensor."""

    body: str
    tensors: Sequence[Tensor]
    in_halves: bool = False
    """Whether it is run twice, with `half` 0 and 1, which two threads may do at once."""
    statement: str = ""
    """For a loop that `each_element` made, what it does to one element."""
    is_invariant: bool = False
    """Whether it is run once for all repetitions of the tape."""


Arguments = dict[str, Any]
Lowering = Callable[[Arguments, Any], list[Routine] | None]
"""From an operation's arguments, by their names in its schema, and its result. None if they have no C++ form."""


def are_floats(*tensors: Tensor) -> bool:
    return all(tensor.dtype is torch.float32 for tensor in tensors)


def each_element(statement: str, tensors: Sequence[Tensor]) -> Routine:
    """Run `statement` throughout the first tensor's shape. It writes that one's element `{0}`, and reads `{1}`, ..."""
    in_halves = tensors[0].numel() >= _WORTH_HALVING
    loops, elements = _nest(tensors, tensors[0], in_halves)
    body = _wrapped(loops, statement.format(*elements), "#pragma omp simd\n")
    return Routine(body, tensors, in_halves, statement)


def in_sequence(statement: str, tensors: Sequence[Tensor]) -> Routine:
    """Like `each_element`, but for one element after another, so that `statement` may write anything, or return."""
    loops, elements = _nest(tensors, tensors[0])
    return Routine(_wrapped(loops, statement.format(*elements)), tensors)


def accumulate(term: str, total: Tensor, *tensors: Tensor) -> Routine:
    """Add `term`, in which `{0}`, `{1}`, ... are elements of `tensors`, to `total`, which broadcasts to them."""
    total = total.expand_as(tensors[0])
    loops, (*elements, place) = _nest([*tensors, total], tensors[0])
    term = term.format(*elements)
    if not loops or f"i{len(loops) - 1}*" in place:
        return Routine(_wrapped(loops, f"{place} += {term};", "#pragma omp simd\n"), [*tensors, total])
    inner = _wrapped(loops[-1:], f"sum += {term};", "#pragma omp simd reduction(+:sum)\n")
    return Routine(
        _wrapped(loops[:-1], f"{C_TYPES[total.dtype]} sum = 0;\n{inner}\n{place} += sum;"), [*tensors, total]
    )


def each_line(statement: str, dim: int, tensors: Sequence[Tensor]) -> Routine:
    """Run `statement` for each line along `dim`. In it, `{0}(k)` is element `k` of the first tensor's line."""
    tensors = [tensor.reshape(1) if tensor.ndim == 0 else tensor for tensor in tensors]
    starts = [tensor.select(dim, 0) for tensor in tensors]
    loops, firsts = _nest(starts, starts[0])
    lines = [
        f"[&](long k) -> {C_TYPES[tensor.dtype]}& {{ return (&{first})[k * {tensor.stride(dim)}]; }}"
        for first, tensor in zip(firsts, tensors, strict=True)
    ]
    return Routine(_wrapped(loops, statement.format(*[f"({line})" for line in lines])), tensors)


def _nest(tensors: Sequence[Tensor], leader: Tensor, in_halves: bool = False) -> tuple[list[str], list[str]]:
    """Loops in the order of `leader`'s memory, merged where every tensor allows; and each tensor's element."""
    strides = [tensor.expand(leader.shape).stride() for tensor in tensors]
    dims: list[tuple[int, list[int]]] = []
    for dim in sorted(range(leader.ndim), key=lambda dim: -leader.stride()[dim]):
        size, steps = leader.shape[dim], [each[dim] for each in strides]
        if dims and dims[-1][1] == [size * step for step in steps]:
            dims[-1] = dims[-1][0] * size, steps
        elif size != 1:
            dims.append((size, steps))
    loops = [f"for (long i{n} = 0; i{n} < {size}; i{n}++)" for n, (size, _) in enumerate(dims)]
    if in_halves:
        size, middle = dims[0][0], dims[0][0] // 2
        loops[0] = f"for (long i0 = half * {middle}; i0 < {middle} + half * {size - middle}; i0++)"
    offsets = [[f"i{n}*{steps[t]}" for n, (_, steps) in enumerate(dims) if steps[t]] for t in range(len(tensors))]
    return loops, [f"t{t}[{' + '.join(terms) or 0}]" for t, terms in enumerate(offsets)]


def _wrapped(loops: list[str], statement: str, pragma: str = "") -> str:
    heads = [*loops[:-1], pragma + loops[-1]] if loops else []
    return "\n".join([*heads, f"{{ {statement} }}"])
