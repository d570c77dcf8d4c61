"""Calling a function many times in a row: updates on several batches, the steps of a rollout, and chunks of rows."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.captured import Captured
from rlpipe.compute.tensors import CPU, to_tensors
from rlpipe.data.batch import Batch, to_arrays

Function = Callable[[Any, Batch], dict[Any, Tensor]]
Updates = Callable[[Batch], Iterable[dict[str, Tensor]]]

_CHUNK = 128  # rows


def numbered_metrics(updates: Updates, batch: Batch) -> dict[Any, Tensor]:
    """Run `updates`, and return their metrics as a tape's outputs, by the update's number and the name."""
    outputs: dict[Any, Tensor] = {}
    for number, metrics in enumerate(updates(batch)):
        outputs[number, None] = torch.zeros(())  # an update may have no metric
        for name, value in metrics.items():
            outputs[number, name] = torch.as_tensor(value).detach().contiguous()
    return outputs


def each_update(outputs: dict[Any, Any], as_tensors: bool) -> Iterator[dict[str, Any]]:
    """The metrics of each update, from arrays of `numbered_metrics` that have a row for each call."""
    numbers = [number for number, name in outputs if name is None]
    columns = {key: values for key, values in outputs.items() if key[1] is not None}
    if as_tensors:
        columns = {key: torch.from_numpy(values).unbind() for key, values in columns.items()}
    for turn in range(len(outputs[0, None]) if numbers else 0):
        updates: list[dict[str, Any]] = [{} for _ in numbers]
        for (number, name), values in columns.items():
            updates[number][name] = values[turn]
        yield from updates


def in_chunks(rows: Batch) -> tuple[Batch, int]:
    """Rows as stacked arrays of one shape, so that one tape serves any number of them, and how many chunks that is.

    The last chunk is filled up with the last row.
    """
    count = -(-len(rows) // _CHUNK)
    indices = np.arange(count * _CHUNK).reshape(count, _CHUNK)
    return to_arrays(rows).map(lambda field: field.take(indices, 0, mode="clip")), count


def stacked_outputs(
    function: Function, captured: Captured | None, argument: Any, batches: Batch, count: int, period: object, acts: bool
) -> dict[Any, Any]:
    """`function(argument, batch)` for `count` stacked batches of arrays on a CPU, as stacked arrays."""
    if captured:
        parts = list(captured.repeat(argument, batches, count, period, acts=acts))
    else:
        calls = (function(argument, to_tensors(batches[turn], CPU)) for turn in range(count))
        parts = [{name: each.numpy()[None] for name, each in outputs.items()} for outputs in calls]
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
