"""Tapes: the recorded kernels of a function, run again with no Python, modules or autograd between them.

With a small network, that machinery takes most of the time. On a tape every intermediate tensor keeps its memory,
so views cost nothing, and each kernel writes where it wrote before.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlpipe.compute.capture.kernels import Kernel
from rlpipe.compute.capture.native import Build, Function
from rlpipe.compute.capture.noise import split_noise
from rlpipe.compute.capture.pruning import needed_calls
from rlpipe.compute.capture.recording import Call, Recording
from rlpipe.compute.threads import SecondCore
from rlpipe.data.batch import Batch

_SECONDS_PER_CALL, _SECONDS_PER_PRODUCT = 3e-6, 2.5e-11  # the second for each multiplication in a matrix product


class Feed(Protocol):
    """A source of new values for each replay, such as noise."""

    inputs: list[Tensor]

    def once(self) -> None:
        """Fill the `inputs` for one replay."""

    def ahead(self, count: int) -> list[Any]:
        """The values of the `inputs` for `count` replays, as contiguous arrays."""


class Tape:
    """A function's recorded kernels, which read the tensors of `batch` and write to `outputs`."""

    def __init__(
        self,
        recording: Recording,
        batch: Batch,
        outputs: dict[Any, Tensor],
        bind: Callable[[Call], list[Kernel]],
        second_core: SecondCore,
    ) -> None:
        self._bind, self._second_core = bind, second_core
        calls = needed_calls(recording.calls(), list(outputs.values()), recording.has_made)
        self.nominal_seconds = sum(map(_nominal_seconds, calls))
        """What an uncompiled replay takes on a typical core. It is never timed, so that a seed repeats."""
        noise, self._calls = split_noise(calls, recording.has_made)
        self._feeds: list[Feed] = [recording.host, *noise] if recording.host else [*noise]
        self._kernels = self._plain = self._after_feeds([kernel for call in self._calls for kernel in bind(call)])

        given = recording.inputs(batch)
        self._read = [*(each for _, each in given), *(each for feed in self._feeds for each in feed.inputs)]
        self._results = list(outputs.values())
        # Copies go through NumPy: a replay pushes torch's long code paths out of the CPU's caches.
        self._inputs = [(index, each.numpy()) for index, each in given]
        self._outputs = {name: tensor.detach().numpy() for name, tensor in outputs.items()}

    @cached_property
    def build(self) -> Build:
        """Its native form. The first use starts the compiler."""
        return Build(self._calls, self._read, self._results)

    @cached_property
    def _native(self) -> list[Kernel]:
        return self._after_feeds(self.build.kernels(self._bind, self._second_core))

    def use_native(self, native: bool) -> None:
        """Replay the native form, which may have to be waited for, or else torch's kernels."""
        self._kernels = self._native if native else self._plain

    def on_arrays(self, inputs: list[tuple[str, Any]]) -> dict[str, Any]:
        """The outputs for the `leaves` of a batch of arrays."""
        for index, place in self._inputs:
            place[...] = inputs[index][1]
        for kernel in self._kernels:
            kernel()
        return {name: array.copy() for name, array in self._outputs.items()}

    def on_tensors(self, inputs: list[tuple[str, Any]]) -> dict[str, Tensor]:
        """The outputs for the `leaves` of a batch of tensors."""
        for index, place in self._inputs:
            place[...] = inputs[index][1].numpy()
        with np.errstate(all="ignore"):  # as in torch; the trainer checks for NaN
            for kernel in self._kernels:
                kernel()
        return {name: torch.from_numpy(array.copy()) for name, array in self._outputs.items()}

    def repeat(self, inputs: list[Any], count: int) -> dict[Any, Any]:
        """The outputs of `count` replays. They and the arrays `inputs` have a first dimension of that size.

        The tape's outputs must be contiguous. If all of it is compiled, this is one native call.
        """
        outputs = {name: np.empty((count, *each.shape), each.dtype) for name, each in self._outputs.items()}
        function = self._kernels[-1] if len(self._kernels) == len(self._feeds) + 1 else None
        if isinstance(function, Function):
            series = [np.array(inputs[index], place.dtype, order="C") for index, place in self._inputs]
            for feed in self._feeds:
                series += feed.ahead(count)
            function.repeat(count, [*series, *outputs.values()])
            return outputs
        with np.errstate(all="ignore"):
            for turn in range(count):
                for index, place in self._inputs:
                    place[...] = inputs[index][turn]
                for kernel in self._kernels:
                    kernel()
                for name, array in self._outputs.items():
                    outputs[name][turn] = array
        return outputs

    def _after_feeds(self, kernels: list[Kernel]) -> list[Kernel]:
        return [*(feed.once for feed in self._feeds), *kernels]


def _nominal_seconds(call: Call) -> float:
    products: int = call.result.numel() * call.args[-1].shape[0] if call.name in ("mm", "addmm") else 0
    return _SECONDS_PER_CALL + _SECONDS_PER_PRODUCT * products
