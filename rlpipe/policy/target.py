"""A slow copy of a network, for bootstrapping."""

import copy
from typing import Any

import torch
from torch import nn


class TargetNetwork:
    """Follows `source`: its parameters, and its buffers too. It always runs in eval mode, without gradients."""

    def __init__(self, source: nn.Module) -> None:
        self._source = source
        self._network = copy.deepcopy(source).requires_grad_(False).eval()
        self._ticks = 0
        self._parameters = list(self._network.parameters()), list(source.parameters())
        self._has_buffers = any(True for _ in source.buffers())

    def __call__(self, *inputs: Any) -> Any:
        return self._network(*inputs)

    def follow(self, period: int = 1, rate: float = 1.0) -> None:
        """Call this after each update. Every `period` calls, it moves the fraction `rate` towards the source."""
        self._ticks += 1
        if self._ticks % period == 0:
            with torch.no_grad():
                for mine, theirs in zip(*self._parameters, strict=True):
                    mine.lerp_(theirs, rate)
                if self._has_buffers:
                    for buffer, source in zip(self._network.buffers(), self._source.buffers(), strict=True):
                        buffer.copy_(source)

    def state_dict(self) -> dict[str, Any]:
        return {"ticks": self._ticks, "network": self._network.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ticks = state["ticks"]
        self._network.load_state_dict(state["network"])
