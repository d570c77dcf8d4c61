"""Cutting rows into shuffled minibatches."""

from collections.abc import Iterator

import numpy as np
import torch

from rlpipe.compute.tensors import to_tensors
from rlpipe.data.batch import Batch
from rlpipe.functional.returns import continues
from rlpipe.utils.distributed import largest


def minibatches(rows: Batch, size: int, rng: np.random.Generator, length: int = 1) -> Iterator[Batch]:
    """One shuffled pass over `rows`, in runs of `length` consecutive ones. The last minibatch may be short.

    Every rank gets as many as the rank with the most rows, or they could not average their gradients.
    """
    order, own_count = rng.permutation(-(-len(rows) // length)), -(-len(rows) // size)
    if (count := largest(own_count)) > own_count:
        order = np.resize(order, count * size // length)
    order = (order[:, None] * length + np.arange(length)).ravel() % len(rows)  # the last run is filled from the first
    for indices in to_tensors(order, rows.value_target.device).split(size):
        batch = rows.map(lambda field: field.index_select(0, indices))  # noqa: B023
        if "linked" in batch:
            batch.linked = batch.linked.view(-1, length)
        yield batch


def as_sequences(rollout: Batch, *names: str) -> Batch:
    """The named fields, one env's steps after another's, and where a row is `linked` to the one before it."""
    linked = torch.as_tensor(continues(rollout)).roll(1, 0)  # an env's last step is never continued
    return Batch(rollout.select(*names), linked=linked).map(lambda field: field.transpose(0, 1)).flatten()
