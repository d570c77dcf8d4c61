"""Lowering torch's common operations to C++. Whatever has no lowering here stays a call to torch."""

from rlpipe.compute.capture.lowering.indexing import INDEXING
from rlpipe.compute.capture.lowering.loops import C_TYPES, Routine
from rlpipe.compute.capture.lowering.pointwise import EXPRESSIONS, pointwise
from rlpipe.compute.capture.lowering.products import PRODUCTS, Known, product
from rlpipe.compute.capture.lowering.reductions import REDUCTIONS
from rlpipe.compute.capture.recording import Call

OPERATIONS = {*EXPRESSIONS, *REDUCTIONS, *INDEXING, *PRODUCTS}
"""The names of the operations that have a lowering. Each only computes its results."""


def lower(call: Call, known: Known) -> list[Routine] | None:
    """C++ routines that do what `call` did, or None if it has no lowering."""
    if not call.results or "out" in call.kwargs:
        return None
    if not all(each.dtype in C_TYPES and each.is_cpu and each.numel() for each in [*call.results, *call.tensors]):
        return None
    given, name = call.named_arguments, call.name.removesuffix("_")
    if name in PRODUCTS:
        return product(given, call.result, known)
    if name in ("max", "min") and "other" in given:
        name += "imum"
    if lowering := REDUCTIONS.get(name) or INDEXING.get(name):
        return lowering(given, call.result)
    return pointwise(name, given, call.result)
