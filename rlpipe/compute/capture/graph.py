"""CUDA graphs: a function's kernels, launched again in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture.recording import Recording, Untraceable
from rlpipe.data.batch import Batch


class Graph:
    """A graph of the plain `function(batch)`. `recording`, of the same call, shows what that reads and draws from."""

    def __init__(
        self, function: Callable[[Batch], dict[str, Tensor]], recording: Recording, batch: Batch, device: torch.device
    ) -> None:
        if stray := recording.stray_call(device):  # a graph would keep that tensor's present value for ever
            raise Untraceable(f"its {stray.name} uses a tensor that is not on {device}")
        self._batch = batch  # the graph reads its memory
        self._inputs = recording.inputs(batch)
        self._graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        for generator in recording.own_generators:
            self._graph.register_generator_state(generator)

        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):  # cuBLAS and cuDNN set a stream up at its first use, which a graph cannot hold
            Recording.rehearsal(function, batch)
        torch.cuda.current_stream(device).wait_stream(side)
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._outputs = function(batch)

    def on_tensors(self, inputs: list[tuple[str, Any]]) -> dict[str, Tensor]:
        """The outputs for the `leaves` of a batch of tensors."""
        for index, place in self._inputs:
            place.copy_(inputs[index][1], non_blocking=True)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}
