"""Running recurrent networks: a step at a time when acting, and over sequences when learning.

A loss calls `recall` and `recall_next` for a network's inputs. So one loss serves models with and without a `Memory`.
"""

from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.tensors import network_input
from rlpipe.data.batch import Batch
from rlpipe.model.memory import Memory, has_previous_step, step_columns, with_columns


def recall(network: Any, batch: Batch) -> Any:
    """What `network` takes for `batch.obs`: the features of its `Memory`, or without one the observations."""
    if (memory := _memory_of(network)) is None:
        return network_input(batch.obs)
    return memory(*recurrent_inputs(memory, batch))[0]


def recall_next(network: Any, batch: Batch) -> Any:
    """What `network` takes for `batch.next_obs`. A `Memory` reads the whole sequence up to it, with its own weights."""
    if (memory := _memory_of(network)) is None:
        return network_input(batch.next_obs)
    steps = batch.sequence.window
    features = memory(*_after_burn_in(memory, batch.sequence, steps))[0].unflatten(0, steps.linked.shape)
    index = batch.sequence.next_step[:, :, None].expand(-1, -1, features.shape[2])
    return features.gather(1, index).flatten(0, 1)


def advance(inputs: Batch, *networks: Any) -> tuple[list[Any], dict[str, Tensor]]:
    """For acting: what each network takes for `inputs.obs`, and a dict with any `next_state` of their memories."""
    obs = network_input(inputs.obs)
    taken: list[Any] = []
    outputs: dict[str, Tensor] = {}
    for network in networks:
        features = obs
        if (memory := _memory_of(network)) is not None:
            features, outputs["next_state"] = memory(obs, outputs.get("next_state", inputs.state))
        taken.append(features)
    return taken, outputs


def recurrent_inputs(network: Any, batch: Batch) -> tuple[Any, Tensor, Tensor | None]:
    """The `obs`, `state` and `linked` with which a recurrent network reads a batch's rows, after any burn-in."""
    if "sequence" not in batch:
        return network_input(batch.obs), batch.state, batch.get("linked")
    return _after_burn_in(network, batch.sequence, batch.sequence.window[:, : batch.sequence.mask.shape[1]])


def row_mean(batch: Batch, values: Tensor) -> Tensor:
    """The mean of `values`, which have a row for each transition, without the padding of any sequences."""
    if "sequence" not in batch:
        return values.mean()
    mask = batch.sequence.mask.flatten()
    mean: Tensor = (values.reshape(len(mask), -1).mean(1) * mask).sum() / mask.float().sum()
    return mean


def transitions(batch: Batch) -> Batch:
    """A batch from replay with a row for each transition. The fields that describe whole sequences stay as they are."""
    if "sequence" not in batch:
        return batch
    whole = batch.select("sequence", "row", "weight", "td_error")
    steps = Batch({name: value for name, value in batch.items() if name not in whole})
    return Batch(steps.flatten(), **whole)


def with_states(batch: Batch, state_size: int, reads_previous_step: bool) -> Batch:
    """Give a `state` to each step of a batch of sequences that has none recorded, as in a dataset.

    `is_carried` marks the columns that a step takes from the burn-in. It leaves out those of the previous step.
    """
    sequence = Batch(batch.sequence)
    for name, steps in batch.sequence.select("before", "window").items():
        rows = steps.select("state", "previous", "linked").flatten()
        state = rows.state if "state" in rows else rows.previous.reward.new_zeros(len(rows.linked), state_size)
        is_carried = steps.linked[:, :1].expand(-1, state_size)
        if reads_previous_step:
            previous = step_columns(rows.previous.action, rows.previous.reward)
            is_missing = rows.linked & ~has_previous_step(state)
            state = with_columns(state, 0, torch.where(is_missing[:, None], previous, state[:, : previous.shape[1]]))
            is_carried = with_columns(is_carried, 0, torch.zeros_like(is_carried[:, : previous.shape[1]]))
        sequence[name] = Batch(steps.select("obs", "linked"), state=state.unflatten(0, steps.linked.shape))
        if name == "window":
            sequence.is_carried = is_carried.contiguous()
    return Batch(batch, sequence=sequence)


def _after_burn_in(network: Any, sequence: Batch, steps: Batch) -> tuple[Any, Tensor, Tensor]:
    state = steps.state
    if "before" in sequence:
        before = sequence.before
        with torch.no_grad():
            rows = before.flatten()
            burned = network(network_input(rows.obs), rows.state, before.linked)[-1].unflatten(0, before.linked.shape)
        state = with_columns(state, 0, torch.where(sequence.is_carried, burned[:, -1], state[:, 0])[:, None])
    return network_input(steps.select("obs").flatten().obs), state.flatten(0, 1), steps.linked


def _memory_of(network: Any) -> Memory | None:
    memory = getattr(network, "memory", None)
    return memory if isinstance(memory, Memory) else None
