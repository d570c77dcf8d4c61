"""Running one of our update rules over flat parameters."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.flat import FlatParameters
from rlpipe.compute.optimizers.rules import Rule, Span
from rlpipe.compute.settings import UpdateSettings


class FlatOptimizer:
    """An optimiser over flat parameters. Its state is kept by parameter name, so that it survives freezing."""

    def __init__(self, rule: Rule, settings: UpdateSettings) -> None:
        self.rule, self._settings = rule, settings
        self._state: dict[str, dict[str, Tensor]] = {slot: {} for slot in rule.slots}
        self._counts: dict[str, int] = {}  # the steps that each parameter had taken when its span was made
        self._spans: list[Span] = []
        self._members: list[tuple[int, list[str]]] = []  # each span's group, and the names of its parameters

    def arrange(self, flat: FlatParameters, groups: dict[str, int], forget: set[str]) -> None:
        """Work on `flat` from now on. The parameters named in `forget` are new, and start with no state."""
        self._counts = {name: count for name, count in self._steps().items() if name not in forget}
        vectors = {slot: torch.zeros_like(flat.weights) for slot in self._state}
        for slot, by_name in self._state.items():
            for name, view in flat.views(vectors[slot]).items():
                by_name[name] = view.copy_(by_name[name]) if name in by_name and name not in forget else view

        self._spans, self._members, stop = [], [], 0
        for (group, steps), run in groupby(flat.named, lambda name: (groups[name], self._counts.get(name, 0))):
            names = list(run)
            start, stop = stop, stop + sum(flat.named[name].numel() for name in names)
            state = {slot: vector[start:stop] for slot, vector in vectors.items()}
            self._spans.append(Span(flat.weights[start:stop], flat.grad[start:stop], state, steps))
            self._members.append((group, names))

    def prepare(self, groups: Sequence[tuple[float, float]]) -> None:
        """Count a step, with this learning rate and weight decay for each group."""
        for span, (group, _) in zip(self._spans, self._members, strict=True):
            span.steps += 1
            self.rule.prepare(span, *groups[group], self._settings)

    def unprepare(self) -> None:
        """Take back the count of a step."""
        for span in self._spans:
            span.steps -= 1

    @property
    def prepared(self) -> list[Tensor]:
        """The tensors that `prepare` fills."""
        return [span.numbers for span in self._spans]

    def step(self, weight_decays: Sequence[float]) -> None:
        for span, (group, _) in zip(self._spans, self._members, strict=True):
            if weight_decays[group]:
                self.rule.decay(span, weight_decays[group])
            self.rule.step(span)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._steps(), **{slot: dict(by_name) for slot, by_name in self._state.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state, which takes effect at the next `arrange`."""
        self._state = {slot: dict(state.get(slot, {})) for slot in self._state}
        self._counts = dict(state["counts"])
        self._spans, self._members = [], []

    def _steps(self) -> dict[str, int]:
        spans = zip(self._spans, self._members, strict=True)
        return self._counts | {name: span.steps for span, (_, names) in spans for name in names}
