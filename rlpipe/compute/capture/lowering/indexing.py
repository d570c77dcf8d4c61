"""Lowering the operations that move elements: joining, rolling, gathering and scattering."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rlpipe.compute.capture.lowering.loops import Arguments, Lowering, Routine, in_sequence
from rlpipe.compute.capture.lowering.pointwise import copy, pointwise


def _cat(given: Arguments, result: Tensor, stacks: bool = False) -> list[Routine]:
    parts, dim = given["tensors"], given["dim"]
    places = result.unbind(dim) if stacks else result.split([part.shape[dim] for part in parts], dim)
    return [routine for place, part in zip(places, parts, strict=True) for routine in copy(place, part)]


def _slice_backward(given: Arguments, result: Tensor) -> list[Routine]:
    place = torch.ops.aten.slice(result, given["dim"], given["start"], given["end"], given["step"])
    return [*copy(result, 0), *copy(place, given["grad_output"])]


def _select_backward(given: Arguments, result: Tensor) -> list[Routine]:
    return [*copy(result, 0), *copy(result.select(given["dim"], given["index"]), given["grad_output"])]


def _repeat(given: Arguments, result: Tensor) -> list[Routine]:
    repeats = given["repeats"]
    source = given["self"][(None,) * (len(repeats) - given["self"].ndim)]
    tiles = result.view([size for pair in zip(repeats, source.shape, strict=True) for size in pair])
    return copy(tiles, source[(None, slice(None)) * source.ndim])


def _roll(given: Arguments, result: Tensor) -> list[Routine] | None:
    source, shifts, dims = given["self"], given["shifts"], given["dims"]
    if len(shifts) != 1 or not source.ndim or (not dims and source.ndim > 1):
        return None
    dim = dims[0] if dims else 0
    return _pick(source, dim, torch.arange(source.shape[dim]).roll(shifts[0]), result)


def _flip(given: Arguments, result: Tensor) -> list[Routine] | None:
    source, dims = given["self"], given["dims"]
    if len(dims) != 1 or not source.ndim:
        return None
    return _pick(source, dims[0], torch.arange(source.shape[dims[0]]).flip(0), result)


def _index_select(given: Arguments, result: Tensor) -> list[Routine] | None:
    return _pick(given["self"], given["dim"], given["index"], result) if given["self"].ndim else None


def _pick(source: Tensor, dim: int, index: Tensor, result: Tensor) -> list[Routine]:
    dim %= source.ndim
    spread = index.view(-1)[(None,) * dim + (slice(None),) + (None,) * (source.ndim - dim - 1)]
    return [_along(source, dim, spread.expand_as(result), result, "{0} = ENTRY;")]


def _gather(given: Arguments, result: Tensor) -> list[Routine] | None:
    if not given["self"].ndim or not result.ndim:
        return None
    return [_along(given["self"], given["dim"], given["index"], result, "{0} = ENTRY;")]


def _scatter(sign: str, given: Arguments, result: Tensor) -> list[Routine] | None:
    index, values = given["index"], given.get("src")
    if given.get("reduce") or not index.ndim or not result.ndim or (sign != "=" and result.dtype is torch.bool):
        return None
    if values is None:
        values = torch.full((), given["value"], dtype=result.dtype).expand_as(index)
    values = values.as_strided(index.shape, values.stride()) if values.ndim else values.expand_as(index)
    return [*copy(result, given["self"]), _along(result, given["dim"], index, values, f"ENTRY {sign} {{0}};")]


def _along(table: Tensor, dim: int, index: Tensor, values: Tensor, statement: str) -> Routine:
    """As in `gather`: each element of `index` names an entry of `table` along `dim`."""
    strides = list(table.stride())
    strides[dim] = 0
    return _lookup(table, table.as_strided(index.shape, strides), {dim: index}, values, statement, wraps=False)


def _index(given: Arguments, result: Tensor) -> list[Routine] | None:
    return _advanced(given["self"], given["indices"], result, "{0} = ENTRY;")


def _index_put(given: Arguments, result: Tensor) -> list[Routine] | None:
    table, indices, values, adds = given["self"], given["indices"], given["values"], given["accumulate"]
    if adds and result.dtype is torch.bool:
        return None
    mask = indices[0]
    if len(indices) == 1 and mask.dtype is torch.bool and not values.ndim and not adds:
        mask = mask[(..., *(None,) * (table.ndim - mask.ndim))]
        return pointwise("masked_fill", {"self": table, "mask": mask, "value": values}, result)
    writes = _advanced(result, indices, values, f"ENTRY {'+=' if adds else '='} {{0}};")
    return writes and [*copy(result, table), *writes]


def _advanced(table: Tensor, indices: Sequence[Tensor | None], values: Tensor, statement: str) -> list[Routine] | None:
    """As in `table[indices]`, by NumPy's rules: the indices' shape comes first, unless they are next to each other."""
    by_dim = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in by_dim.values()):
        return None
    picked = list(torch.broadcast_shapes(*(index.shape for index in by_dim.values())))
    others = [dim for dim in range(table.ndim) if dim not in by_dim]
    at = min(by_dim) if max(by_dim) - min(by_dim) < len(by_dim) else 0
    sizes, strides = [table.shape[dim] for dim in others], [table.stride(dim) for dim in others]
    sizes[at:at], strides[at:at] = picked, [0] * len(picked)
    spread = {dim: index[(..., *(None,) * (len(others) - at))] for dim, index in by_dim.items()}
    if values.ndim > len(sizes):
        return None
    return [_lookup(table, table.as_strided(sizes, strides), spread, values.expand(sizes), statement, wraps=True)]


def _lookup(
    table: Tensor, bases: Tensor, indices: dict[int, Tensor], values: Tensor, statement: str, wraps: bool
) -> Routine:
    """Run `statement` on each of `values` as `{0}`. Its `ENTRY` is as far beyond its base as the `indices` say.

    With `wraps`, a negative index counts from the end.
    """
    lines = ["long long offset = 0, at;"]
    for number, dim in enumerate(indices, start=2):
        size = table.shape[dim]
        lines.append(f"at = {{{number}}};")
        if wraps:
            lines.append(f"if (at < 0) at += {size};")
        lines.append(f"if (at < 0 || at >= {size}) return 1; offset += at * {table.stride(dim)};")
    lines.append(statement.replace("ENTRY", "(&{1})[offset]"))
    return in_sequence(" ".join(lines), [values, bases, *indices.values()])


INDEXING: dict[str, Lowering] = {
    "cat": _cat,
    "stack": partial(_cat, stacks=True),
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "repeat": _repeat,
    "roll": _roll,
    "flip": _flip,
    "index_select": _index_select,
    "gather": _gather,
    "scatter": partial(_scatter, "="),
    "scatter_add": partial(_scatter, "+="),
    "index": _index,
    "index_put": _index_put,
}
