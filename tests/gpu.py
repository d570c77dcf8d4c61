"""A stand-in for a GPU, which computes on the CPU. Torch's own `torch.cuda.graph` runs on top of it.

It follows torch's `CUDAGraph.cpp`, `CUDAGeneratorImpl.cpp` and `CublasHandlePool.cpp`, and where releases differ,
the stricter one.
"""

import gc
import itertools
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from rlpipe.compute import backend
from rlpipe.compute.capture import captured, internals
from rlpipe.compute.capture.graph import Graph
from rlpipe.compute.capture.kernels import exact_kernels
from rlpipe.compute.capture.recording import Recording
from rlpipe.compute.devices import stream_for
from rlpipe.compute.tensors import CPU
from rlpipe.data import Batch

__package__ = "rlpipe.compute.capture"  # so that the tracer does not follow this code, as it cannot follow torch's C++

DEVICE = torch.device("cpu", 0)  # which is not equal to `CPU`, so rlpipe takes its path for a GPU
_SYNCHRONISING = torch.ops.aten.normal.Tensor_Tensor, torch.ops.aten.linalg_cholesky_ex.default
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


class OnGpu(torch.Tensor):
    """A tensor that says it is on a GPU."""

    is_cpu, is_cuda = False, True


def stacked_frames(steps, episode=10):
    """Stacks of two frames of 64 x 64, as tensors."""
    frames = torch.randint(
        256, (steps + 2, 1, 1, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    stacks, zeros = torch.cat([frames[:-1], frames[1:]], 2), torch.zeros(steps, 1, dtype=torch.int64)
    ends = (torch.arange(steps) % episode == episode - 1)[:, None]
    steps = Batch(obs=stacks[:-1], next_obs=stacks[1:], action=zeros, reward=zeros, stream=zeros)
    return Batch(steps, terminated=ends, truncated=zeros > 0)


class Stream:
    def __init__(self):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Gpu(threading.local):
    """What each thread has for itself is set in `__init__`, and the rest is shared."""

    def __init__(self, shared):
        self.shared, self.stream = shared, shared.default_stream

    def before_kernel(self, op):
        shared = self.shared
        if op in _SYNCHRONISING and shared.capture:
            shared.capture.is_valid = False
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if op in _SYNCHRONISING and shared.sync_mode == "error" and shared.notices_syncs:
            raise RuntimeError("called a synchronizing CUDA operation")
        if op in _PRODUCTS:
            new = SimpleNamespace(is_private=bool(shared.capture), is_freed=False)
            workspace = shared.workspaces.setdefault(self.stream, new)
            if shared.capture:
                shared.capture.workspace = workspace
                shared.capture.owns_workspace |= workspace is new

    def clear_workspaces(self, *streams):
        """A workspace in a graph's private memory stays reserved for as long as that graph lives."""
        for stream in streams or list(self.shared.workspaces):
            if (workspace := self.shared.workspaces.pop(stream, None)) and not workspace.is_private:
                workspace.is_freed = True


class CUDAGraph:
    """It has no effect while it captures, and replays kernels on the same memory."""

    def __init__(self, gpu):
        self.gpu, self.generators, self.kernels = gpu, [], []
        self.stream = self.workspace = None
        self.is_valid, self.owns_workspace = True, False

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        shared = self.gpu.shared
        assert self.gpu.stream is not shared.default_stream and capture_error_mode == "thread_local"
        shared.capture, self.stream, self.pool = self, self.gpu.stream, pool
        shared.pools_in_use.add(pool)
        shared.locked_generators |= {"default", *map(id, self.generators)}
        shared.capture_began.set()
        self.is_valid = not shared.other_thread_is_busy
        if gc.isenabled():  # it may run at any allocation
            gc.collect()
        self.recording, self.stack = Recording(), ExitStack()
        self.stack.enter_context(internals.intercepting(self.recording._record))

    def capture_end(self):
        shared = self.gpu.shared
        self.stack.close()
        self.recording.undo()
        shared.capture = None
        if not self.is_valid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        shared.pools_in_use.remove(self.pool)
        shared.locked_generators -= {"default", *map(id, self.generators)}
        assert set(map(id, self.recording.own_generators)) <= set(map(id, self.generators))
        self.kernels = [kernel for call in self.recording.calls() for kernel in exact_kernels(call)]

    def replay(self):
        assert not (self.workspace and self.workspace.is_freed), "an illegal memory access"
        self.gpu.shared.replays.add((threading.current_thread().name, self.gpu.stream))
        for kernel in self.kernels:
            kernel()

    def __del__(self):
        if self.stream:
            self.gpu.clear_workspaces(self.stream)
        if self.owns_workspace:
            self.workspace.is_freed = True
        if self.gpu.shared.capture:
            self.gpu.shared.capture.is_valid = False


@pytest.fixture
def gpu(monkeypatch):
    """Puts every policy on the stand-in, and returns the state that its threads share."""
    shared = SimpleNamespace(default_stream=Stream(), workspaces={}, capture=None, replays=set())
    shared.sync_mode, shared.notices_syncs, shared.other_thread_is_busy = 0, True, False
    shared.pools_in_use, shared.locked_generators, shared.capture_began = set(), set(), threading.Event()
    state, pool, record = Gpu(shared), itertools.cycle([Stream() for _ in range(32)]), Recording._record

    def recording_a_kernel(self, op, args, kwargs):
        state.before_kernel(op)
        return record(self, op, args, kwargs)

    def graph_on_the_cpu(function, recording, batch, device):
        assert not any(tensor.grad_fn for _, tensor in recording._made.values()), "it would pin the default stream"
        return Graph(function, recording, batch, CPU)

    class StreamContext:
        """Unlike a generator, it stays in effect if `__exit__` is never called."""

        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, state.stream = state.stream, self.stream

        def __exit__(self, *_):
            state.stream = self.before

    functions = {
        "CUDAGraph": lambda: CUDAGraph(state),
        "Stream": lambda device=None: next(pool),
        "stream": StreamContext,
        "current_stream": lambda device=None: state.stream,
        "graph_pool_handle": object,
        "get_sync_debug_mode": lambda: shared.sync_mode,
        "set_sync_debug_mode": lambda mode: setattr(shared, "sync_mode", mode),
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
    }
    native = {
        "_host_emptyCache": lambda: None,
        "_cuda_clearCublasWorkspaces": state.clear_workspaces,
        "_cuda_endAllocateToPool": lambda device, pool: shared.pools_in_use.discard(pool),
    }
    for name, value in functions.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name, value in native.items():
        monkeypatch.setattr(torch._C, name, value, raising=False)
    monkeypatch.setattr(Recording, "_record", recording_a_kernel)
    monkeypatch.setattr(captured, "Graph", graph_on_the_cpu)
    monkeypatch.setattr(backend, "choose_device", lambda name, cuda: DEVICE)
    stream_for.cache_clear()
    yield shared
    stream_for.cache_clear()


@pytest.fixture
def backward_on_another_thread(monkeypatch):
    """As torch runs a GPU's backward pass, unless multithreading is off."""
    run = torch.autograd._engine_run_backward

    def run_backward(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return run(*args, **kwargs)
        results = []
        (thread := threading.Thread(target=lambda: results.append(run(*args, **kwargs)))).start()
        thread.join()
        return results[0]

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", run_backward)
