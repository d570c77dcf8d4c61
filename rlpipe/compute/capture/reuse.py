"""Giving a compiled tape's intermediate tensors the memory of those that are no longer needed.

On a tape each has memory of its own, which for a few wide layers is more than the processor's cache holds.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Call, place_of


def temporaries(calls: list[Call], outputs: list[Tensor]) -> set[int]:
    """The `place_of` each tensor that one of `calls` makes, other than the `outputs`."""
    made: set[int] = set()
    seen: set[int] = set()
    for call in calls:
        seen.update(map(place_of, call.tensors))
        made |= set(map(place_of, call.results)) - seen
    return made - set(map(place_of, outputs))


def reuse_memory(steps: Sequence[Sequence[Tensor]], movable: Container[int]) -> dict[int, Tensor]:
    """The block of bytes to use in place of each `movable` tensor's memory, given the tensors that each step uses."""
    last_use = {place_of(tensor): index for index, tensors in enumerate(steps) for tensor in tensors}
    blocks: dict[int, Tensor] = {}
    free: dict[int, list[Tensor]] = defaultdict(list)  # by size; the last to be freed is likeliest to be in the cache
    for index, tensors in enumerate(steps):
        sizes = {place_of(each): each.untyped_storage().size() for each in tensors if place_of(each) in movable}
        for place, size in sizes.items():
            if place not in blocks:
                blocks[place] = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
        for place, size in sizes.items():
            if last_use[place] == index:
                free[size].append(blocks[place])
    return blocks
