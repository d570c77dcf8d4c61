"""Target networks."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.compute.backend import Compute
from rlpipe.compute.capture.guard import Guard
from rlpipe.utils.errors import UsageError
from rlpipe.utils.host import Host, recording_host


class TargetNetwork:
    """A target network: a delayed copy of `source`, buffers included, that runs in eval mode without gradients."""

    def __init__(self, source: nn.Module) -> None:
        self._source = Compute.active().place(source)
        self._network = copy.deepcopy(source).requires_grad_(False).eval()
        self._ticks = 0
        self._pair_up()
        Compute.active().targets.append(self)

    def __call__(self, *inputs: Any) -> Any:
        """Run the target network's forward pass."""
        return self._network(*inputs)

    @property
    def memory(self) -> Any:
        """The copy of the source's `memory`, if it has one."""
        return getattr(self._network, "memory", None)

    def follow(self, period: int = 1, rate: float = 1.0) -> None:
        """Call after each update. Every `period` calls, do a hard update, or a soft (Polyak) one if `rate` < 1."""
        if host := recording_host():
            self._follow_in_replays(host, period, rate)
            return
        self._ticks += 1
        if self._ticks % period:
            return
        self.follow_module()
        with torch.no_grad():
            for mine, theirs in self._parameter_pairs:
                mine.lerp_(theirs, rate)
        self.copy_buffers()

    @torch.no_grad()
    def copy_buffers(self) -> None:
        """Copy the source's buffers, such as its observation statistics."""
        for mine, theirs in self._buffer_pairs:
            mine.copy_(theirs)

    def copy_source(self) -> None:
        """Copy the source's weights now (a hard update)."""
        self._network.load_state_dict(self._source.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and the count of `follow` calls."""
        return {"ticks": self._ticks, "network": self._network.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._ticks = state["ticks"]
        self._network.load_state_dict(state["network"])

    def follow_module(self) -> None:
        """Pick up layers of the source that were replaced."""
        if self._guard.changed():
            self._pair_up()

    @torch.no_grad()
    def _follow_in_replays(self, host: Host, period: int, rate: float) -> None:
        """The same kernels run at each call, and between updates they move the copy by 0."""
        is_due = torch.empty((), dtype=torch.bool)
        host.run(partial(self._tick, period, is_due), [is_due], self._untick)
        weight = is_due * rate
        for mine, theirs in self._parameter_pairs:
            mine.lerp_(theirs, weight)
        for mine, theirs in self._buffer_pairs:
            mine.copy_(theirs.where(is_due, mine))

    def _tick(self, period: int, is_due: Tensor) -> None:
        self._ticks += 1
        is_due.numpy()[...] = self._ticks % period == 0

    def _untick(self) -> None:
        self._ticks -= 1

    def _pair_up(self) -> None:
        """Match the copy's tensors to the source's, again whenever a layer of the source has been replaced."""
        _pairs(self._network.state_dict(), self._source.state_dict())  # which refuses a change of shape
        if list(map(type, self._network.modules())) != list(map(type, self._source.modules())):
            state = self._network.state_dict()
            self._network = copy.deepcopy(self._source).requires_grad_(False).eval()
            self._network.load_state_dict(state)
        self._parameter_pairs = _pairs(dict(self._network.named_parameters()), dict(self._source.named_parameters()))
        self._buffer_pairs = _pairs(dict(self._network.named_buffers()), dict(self._source.named_buffers()))
        self._guard = Guard.on_layers(self._source, tensors=True)


def _pairs(mine: dict[str, Any], theirs: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    for name in sorted(mine.keys() | theirs.keys()):
        if (
            name not in mine
            or name not in theirs
            or getattr(mine[name], "shape", 0) != getattr(theirs[name], "shape", 0)
        ):
            raise UsageError(
                f"The model's {name} was added, removed or resized after its target network was made; "
                "replace a layer only by one of the same shape"
            )
    return [(mine[name], theirs[name]) for name in mine]
