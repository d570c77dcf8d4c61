"""Leaving out of a tape the calls whose results nothing uses, such as an actor's when only values are asked for."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Call, place_of


def needed_calls(calls: list[Call], outputs: list[Tensor], is_new: Callable[[Tensor], bool]) -> list[Call]:
    """The calls that lead to the `outputs`, or have an effect. `is_new` tells the tensors that the function made."""
    needed = set(map(place_of, outputs))
    kept = []
    for call in reversed(calls):
        written = [*call.results, *call.written]
        may_have_effect = call.op.namespace != "aten" or torch.Tag.nondeterministic_seeded in call.op.tags
        is_batch_norm = "batch_norm" in call.name  # whose schema hides that it changes the running statistics
        if may_have_effect or is_batch_norm or any(place_of(each) in needed or not is_new(each) for each in written):
            kept.append(call)
            needed.update(map(place_of, call.tensors))
    return kept[::-1]
