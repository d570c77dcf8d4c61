"""Giving a compiled tape's intermediate tensors the memory of those that are no longer needed.

On a tape each has memory of its own, which for a few wide layers is more than the processor's cache holds.
"""

from collections import defaultdict

import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Call, place_of


def reuse_memory(calls: list[Call], movable: list[bool], outputs: list[Tensor]) -> dict[int, Tensor]:
    """The block of bytes to use in place of each intermediate's memory, by `place_of` that.

    Whatever a call that is not `movable` uses, and the `outputs`, stay where they are.
    """
    made: dict[int, int] = {}
    last_use: dict[int, int] = {}
    fixed = set(map(place_of, outputs))
    for index, call in enumerate(calls):
        read, results = set(map(place_of, call.tensors)), set(map(place_of, call.results))
        made |= dict.fromkeys(results - read - last_use.keys(), index)
        last_use |= dict.fromkeys(read | results, index)
        if not movable[index]:
            fixed |= read | results

    blocks: dict[int, Tensor] = {}
    free: dict[int, list[Tensor]] = defaultdict(list)  # by size; the last to be freed is likeliest to be in the cache
    for index, call in enumerate(calls):
        for result in call.results:
            if made.get(place := place_of(result)) == index and place not in fixed:
                size = result.untyped_storage().size()
                blocks[place] = free[size].pop() if free[size] else torch.empty(size, dtype=torch.uint8)
        for place in dict.fromkeys(map(place_of, [*call.tensors, *call.results])):
            if place in blocks and last_use[place] == index:
                free[len(blocks[place])].append(blocks[place])
    return blocks
