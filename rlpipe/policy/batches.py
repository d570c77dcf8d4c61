"""Helpers for `Policy.learn` that stay right under DDP and prioritised replay."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.backend import Compute
from rlpipe.compute.tensors import CPU
from rlpipe.compute.update import Metrics
from rlpipe.data.batch import Batch, is_plain, leaves
from rlpipe.functional.recurrent import sequence_priority
from rlpipe.functional.returns import episode_continues
from rlpipe.model.distributions import device_generator
from rlpipe.policy.memory import row_mean
from rlpipe.utils.distributed import largest, on_any_rank
from rlpipe.utils.errors import UsageError

_BYTES = 2**22


def minibatches(rows: Batch, size: int, rng: np.random.Generator, length: int = 1) -> Iterator[Batch]:
    """Yield shuffled minibatches for one epoch, in sequences of `length` consecutive rows. The last may be short.

    Every rank gets as many as the rank with the most rows, or they could not average their gradients.
    """
    for indices in _shuffled(rows, size, rng, length).split(size):
        yield _select(rows, indices, length)


def minibatch_updates(
    update: Callable[[Batch], Metrics],
    rows: Batch,
    size: int,
    rng: np.random.Generator,
    length: int = 1,
    **constants: Tensor,
) -> Iterator[Metrics]:
    """Yield `update(minibatch)` for each of the `minibatches`, with the `constants` as further fields.

    With `static_graph`, the updates on all full minibatches are one compiled call, and so come before the first yield.
    """
    order, compute = _shuffled(rows, size, rng, length), Compute.active()
    count = len(rows) // size if compute.repeats_updates and _is_small(rows) else 0
    if count:
        indices = order.numpy()[: count * size].reshape(count, size)
        batches = rows.map(lambda field: field.numpy().take(indices, 0))
        if "linked" in batches:
            batches.linked = batches.linked.reshape(count, -1, length)
        for name, value in constants.items():
            batches[name] = value.numpy()[None].repeat(count, 0)
        yield from compute.update_on_each(partial(_one_update, update), batches, count)
    for start in range(count * size, order.shape[0], size):
        yield update(Batch(_select(rows, order[start : start + size], length), **constants))


def _one_update(update: Callable[[Batch], Metrics], batch: Batch) -> list[Metrics]:
    return [update(batch)]


def _is_small(rows: Batch) -> bool:
    """Whether the rows are plain tensors, and so few that a shuffled copy costs little."""
    fields = [each for _, each in leaves(rows)]
    return is_plain(rows) and not any(x.requires_grad for x in fields) and sum(x.nbytes for x in fields) <= _BYTES


def _shuffled(rows: Batch, size: int, rng: np.random.Generator, length: int) -> Tensor:
    device = leaves(rows)[0][1].device
    runs, own_count = math.ceil(len(rows) / length), math.ceil(len(rows) / size)
    if device == CPU:
        order = torch.from_numpy(rng.permutation(runs))
    else:
        order = torch.randperm(runs, generator=device_generator(rng, device), device=device)
    if (count := largest(own_count)) > own_count:
        order = order[torch.arange(count * size // length, device=device) % runs]
    if length > 1:  # pad the last sequence with the first rows
        order = (order[:, None] * length + torch.arange(length, device=device)).ravel() % len(rows)
    return order


def _select(rows: Batch, indices: Tensor, length: int) -> Batch:
    batch = rows.map(lambda field: field.index_select(0, indices))
    if "linked" in batch:
        batch.linked = batch.linked.view(-1, length)
    return batch


def as_sequences(rollout: Batch, *names: str) -> Batch:
    """Flatten the named fields for a recurrent model, one env's steps after another's.

    The field `linked` says where a row continues the episode of the row before it.
    """
    continues = episode_continues(rollout.terminated, rollout.truncated, rollout.stream)
    linked = continues.roll(1, 0)  # an env's last step is never continued
    return Batch(rollout.select(*names), linked=linked).map(lambda field: field.transpose(0, 1)).flatten()


def rollout_rows(rollout: Batch, *names: str) -> Batch:
    """The named fields of a rollout's valid rows, flat. With a recurrent `state` they are `as_sequences`, with that."""
    if "state" in rollout:
        return valid_rows(as_sequences(rollout, *names, "state", "valid"))
    return valid_rows(rollout.select(*names, "valid").flatten())


def minibatch_sequence_length(state_size: int, learn: Any) -> int:
    """The `length` for an on-policy algorithm's minibatches: `learn.sequence_length` if it is recurrent, else 1."""
    if not state_size:
        return 1
    if learn.batch_size % learn.sequence_length:
        raise UsageError(f"policy.learn.batch_size is {learn.batch_size}; make it a multiple of sequence_length")
    return int(learn.sequence_length)


def valid_rows(rows: Batch) -> Batch:
    """Drop the flat `rows` whose `valid` field is false: steps that only reset an env."""
    if "valid" not in rows:
        return rows
    kept = rows.valid.nonzero()[:, 0]
    return rows.select(*(name for name in rows.keys() if name != "valid")).map(lambda field: field[kept])  # noqa: SIM118


def end_to_end(rollout: Batch) -> Batch:
    """The valid rows of a `[steps, envs]` rollout as `[rows, 1]`, one env's after another's."""
    return valid_rows(rollout.map(lambda field: field.transpose(0, 1)).flatten()).map(lambda field: field[:, None])


def replay_loss(batch: Batch, losses: Tensor, td_error: Tensor) -> tuple[Tensor, Metrics]:
    """Reduce per-sample `losses`, `[batch]`, to their mean, and return it with metrics for the replay buffer.

    Under prioritised replay the mean has importance-sampling weights, and the metrics give the buffer each row's new
    priority: the magnitude of `td_error`, which is `[batch]`, or of its mean if it is `[batch, n]`. A sequence gets one
    priority, and its padding counts for nothing.
    """
    if losses.shape != batch.reward.shape:
        raise ValueError(f"losses should have shape {list(batch.reward.shape)}, but has {list(losses.shape)}")
    if "weight" not in batch:
        return row_mean(batch, losses), {}
    weight, errors = batch.weight, td_error.detach().reshape(len(losses), -1).mean(1).abs()
    if "sequence" in batch:
        mask = batch.sequence.mask
        weight, errors = weight[:, None].expand(mask.shape).flatten(), sequence_priority(errors.view(mask.shape), mask)
    return row_mean(batch, weight * losses), {"td_error": errors}


def agreed(condition: bool | Tensor) -> bool:
    """Whether `condition` holds on any rank. Use it to stop early, since all ranks must make the same updates."""
    return on_any_rank(bool(condition))
