"""CUDA graphs: a function's kernels, launched again in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlpipe.compute.capture import internals
from rlpipe.compute.capture.recording import Recording, Untraceable
from rlpipe.compute.capture.tracer import on_this_thread_without_gc
from rlpipe.compute.devices import stream_for
from rlpipe.data.batch import Batch

_failed: list[torch.cuda.CUDAGraph] = []  # kept alive, since torch's allocators may still point to them


class Graph:
    """A graph of the plain `function(batch)`. `recording`, of the same call, shows what that reads and draws from.

    No other thread may use the GPU while it is made.
    """

    def __init__(
        self, function: Callable[[Batch], dict[str, Tensor]], recording: Recording, batch: Batch, device: torch.device
    ) -> None:
        if stray := recording.stray_call(device):  # a graph would keep that tensor's present value for ever
            raise Untraceable(f"its {stray.name} uses a tensor that is not on {device}")
        self._batch = batch  # the graph reads its memory
        self._inputs = recording.inputs(batch)
        self._graph = _new_graph(recording.own_generators)

        # If the garbage collector destroyed an old graph now, that would invalidate this capture.
        with on_this_thread_without_gc(), _on_capture_stream(device) as stream:
            with _refusing_synchronisation():  # cuBLAS and cuDNN also need a first use of the stream, outside a graph
                Recording.rehearsal(function, batch)
            pool = torch.cuda.graph_pool_handle()
            try:
                with _own_cublas_workspace(), torch.cuda.graph(self._graph, pool, stream, "thread_local"):
                    self._outputs = function(batch)
            except BaseException:
                _failed.append(self._graph)
                internals.stop_allocating_from(pool, device)
                _release_generators(recording.own_generators, device)
                raise

    def on_tensors(self, inputs: list[tuple[str, Any]]) -> dict[str, Tensor]:
        """The outputs for the `leaves` of a batch of tensors."""
        for index, place in self._inputs:
            place.copy_(inputs[index][1], non_blocking=True)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}


def _new_graph(generators: list[torch.Generator]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    return graph


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Switch to the capture stream and back. `torch.cuda.graph` does not switch back if its capture fails."""
    before, stream = torch.cuda.current_stream(device), stream_for("capture", device)
    stream.wait_stream(before)
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        before.wait_stream(stream)


@contextmanager
def _refusing_synchronisation() -> Iterator[None]:
    """Find an operation that waits for the GPU before it can break a capture, which torch barely recovers from."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise Untraceable(
            "it waits for the GPU, as torch.normal(mean, std), y[mask] = x and torch.linalg.cholesky do"
        ) from None
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have a capture allocate its cuBLAS workspace in the graph's private memory, and share it with nothing else.

    Otherwise the graphs of a stream share one, which torch frees when any of them is destroyed.
    """
    internals.clear_cublas_workspaces()
    try:
        yield
    finally:
        internals.clear_cublas_workspaces()


def _release_generators(generators: list[torch.Generator], device: torch.device) -> None:
    """Complete a trivial capture. After a failed one, older releases of torch refuse every draw until then."""
    graph = _new_graph(generators)
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        torch.zeros(1, device=device)  # an empty graph gives a warning
    finally:
        graph.capture_end()
