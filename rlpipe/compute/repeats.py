"""Calling a function many times in a row, as an epoch of updates and a rollout do."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.data.batch import Batch

Metrics = dict[str, Tensor]
Updates = Callable[[Batch], Iterable[Metrics]]


def numbered_metrics(updates: Updates, batch: Batch) -> dict[Any, Tensor]:
    """Run `updates`, and return their metrics as a tape's outputs, by the update's number and the name."""
    outputs = {}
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


def joined(parts: list[dict[Any, Any]]) -> dict[Any, Any]:
    """Concatenate the outputs of several runs of calls."""
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
