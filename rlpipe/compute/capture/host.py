"""Recording the host steps of a function that is to be repeated, and running them for its replays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class HostSteps:
    """The host steps of one recorded call. They alone may draw from `rng`."""

    def __init__(self, rng: np.random.Generator | None) -> None:
        self._rng = rng
        self._first_state = self._last_state = self._rng_state()
        self._has_missed_a_draw = self.is_running = False
        self._steps: list[tuple[Callable[[], object], list[tuple[Any, Any]]]] = []
        self._undos: list[Callable[[], None]] = []
        self.inputs: list[Tensor] = []
        """The tensors from which the tape takes the steps' results."""

    @property
    def has_missed_a_draw(self) -> bool:
        return self._has_missed_a_draw or self._rng_state() != self._last_state

    def run(self, step: Callable[[], object], fills: Sequence[Tensor], undo: Callable[[], None] | None = None) -> None:
        self._has_missed_a_draw, self.is_running = self.has_missed_a_draw, True
        try:
            step()
            inputs = [torch.empty_like(each) for each in fills]  # one step may run twice, and fill the same tensors
            pairs = [(fill.numpy(), given.numpy()) for fill, given in zip(fills, inputs, strict=True)]
        finally:
            self._last_state, self.is_running = self._rng_state(), False
        for source, place in pairs:
            place[...] = source
        for fill, given in zip(fills, inputs, strict=True):
            fill.copy_(given)
        self._steps.append((step, pairs))
        self.inputs += inputs
        if undo:
            self._undos.append(undo)

    def undo(self) -> None:
        while self._undos:
            self._undos.pop()()
        if self._rng is not None:
            self._rng.bit_generator.state = self._first_state

    def once(self) -> None:
        """Fill the `inputs` for one replay."""
        for step, pairs in self._steps:
            step()
            for source, place in pairs:
                place[...] = source

    def ahead(self, count: int) -> list[Any]:
        """The values of the `inputs` for `count` replays."""
        if count == 1:
            self.once()
            return [place for _, pairs in self._steps for _, place in pairs]
        plan = [
            (step, [(source, np.empty((count, *source.shape), source.dtype)) for source, _ in pairs])
            for step, pairs in self._steps
        ]
        for turn in range(count):
            for step, pairs in plan:
                step()
                for source, values in pairs:
                    values[turn] = source
        return [values for _, pairs in plan for _, values in pairs]

    def _rng_state(self) -> Any:
        return self._rng and self._rng.bit_generator.state
