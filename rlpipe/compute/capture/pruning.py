"""Leaving out of a tape the calls whose results nothing uses, such as an actor's when only values are asked for."""

from collections.abc import Callable

from torch import Tensor

from rlpipe.compute.capture.lowering import OPERATIONS
from rlpipe.compute.capture.recording import Call, place_of


def needed_calls(calls: list[Call], outputs: list[Tensor], is_new: Callable[[Tensor], bool]) -> list[Call]:
    """The calls that lead to the `outputs`, or have an effect. `is_new` tells the tensors that the function made."""
    needed = set(map(place_of, outputs))
    kept = []
    for call in reversed(calls):
        is_used = any(place_of(each) in needed or not is_new(each) for each in (*call.results, *call.written))
        if is_used or call.name.removesuffix("_") not in OPERATIONS:  # any other may have an effect, as batch norm has
            kept.append(call)
            needed.update(map(place_of, call.tensors))
    return kept[::-1]
