"""Lowering matrix products: to product.hpp where the processor and the shape suit that, and else to torch's BLAS."""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from rlpipe.compute.capture.lowering.loops import Arguments, Routine, are_floats
from rlpipe.compute.capture.lowering.pointwise import copy
from rlpipe.compute.capture.recording import Call, place_of

PRODUCTS = ("mm", "addmm")

_LEAVE_ZEROS = ("relu", "relu_", "threshold_backward")
_FEW_ROWS = 16  # for which packing a layer's weights takes longer than multiplying by them
_MOST_KEPT = 2**14  # weights that are kept packed
_MOST_LANES = 16  # of a vector
_SPAN, _THIN = 64, 4  # as in thin_product.hpp


class Known(NamedTuple):
    """What a tape's other calls tell of its tensors, each by its `place_of`."""

    constant: Container[int] = ()
    """Those that the tape only reads."""
    sparse: Container[int] = ()
    """Those that likely hold many zeros."""


def known_of(calls: list[Call], inputs: list[Tensor]) -> Known:
    changing = {place_of(each) for call in calls for each in (*call.results, *call.written)}
    read = {place_of(each) for call in calls for each in call.tensors}
    sparse = {place_of(call.result) for call in calls if call.name in _LEAVE_ZEROS}
    return Known(read - changing - set(map(place_of, inputs)), sparse)


def product(given: Arguments, result: Tensor, known: Known) -> list[Routine] | None:
    adds = "mat1" in given
    left, right = given["mat1" if adds else "self"], given["mat2"]
    layouts = _layout(right), _layout(left)
    scaled = (given.get("alpha", 1), given.get("beta", 1)) != (1, 1)
    if None in layouts or scaled or not are_floats(left, right, result) or not result.is_contiguous():
        return None
    (rows, columns), depth = result.shape, left.shape[1]
    bias = given["self"] if adds else result
    is_row = not adds or (bias.shape == (columns,) and bias.is_contiguous() and are_floats(bias))
    keeps_packed = rows <= _FEW_ROWS and right.numel() <= _MOST_KEPT and place_of(right) in known.constant
    packing_pays = keeps_packed or ((rows >= 8 or right.stride(1) == 1) and torch.get_num_threads() <= 2)
    tiles = is_row and packing_pays
    in_halves = tiles and rows % 2 == 0 and max(rows * columns, rows * depth) >= 2**15
    rows //= 1 + in_halves
    blas = f"gemm_({columns}, {rows}, {depth}, t1, {layouts[0]}, t2, {layouts[1]}, {int(adds)}, t0);"  # column-major
    if not tiles:
        return [*(copy(result, bias) if adds else []), Routine(blas, [result, right, left])]

    a, b = (f"{matrix.stride(0)}, {matrix.stride(1)}" for matrix in (left, right))
    routines, tensors, factor = [], [result, right, left, bias], f"Matrix{{t1, {b}}}"
    if keeps_packed:
        packed = torch.empty(depth * (columns + _MOST_LANES))
        packing = f"#ifdef HAS_TILES\npack_whole({factor}, {depth}, {columns}, t0);\n#endif"
        routines, tensors, factor = [Routine(packing, [packed, right], is_invariant=True)], [*tensors, packed], "t4"
    kernel = "tiled" if keeps_packed else _kernel(rows, left, right, adds, known)
    lines = [
        f"t0 += half * {rows * columns}; t2 += half * {rows * left.stride(0)};",
        "#ifdef HAS_TILES",
        f"{kernel}<{rows}, {columns}>({depth}, {{t2, {a}}}, {factor}, {'t3' if adds else 'nullptr'}, t0);",
        "#else",
        f"for (long i = 0; i < {rows * columns * adds}; i++) t0[i] = t3[i % {columns}];",
        blas,
        "#endif",
    ]
    return [*routines, Routine("\n".join(lines), tensors, in_halves)]


def _kernel(rows: int, left: Tensor, right: Tensor, adds: bool, known: Known) -> str:
    """The C++ function that suits the product's shape and layout, for that many of its rows."""
    depth, columns = right.shape
    if columns % _SPAN == 0 and (depth <= _THIN or (rows <= _THIN and right.stride(1) == 1)):
        return "spans"
    if columns <= _THIN and left.stride(1) == right.stride(0) == 1 and depth % (2 * _MOST_LANES) == 0:
        return "dots"
    if columns <= _THIN and left.stride(0) == 1 and rows % _SPAN == 0 and not adds:
        return "transposed_spans"
    return "sparse" if rows > _FEW_ROWS and place_of(left) in known.sparse else "tiled"


def _layout(matrix: Tensor) -> str | None:
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return f"'N', {max(down, columns)}"
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return f"'T', {max(across, rows)}"
    return None
