"""What surrounds a CUDA graph, with torch's graph replaced by a stand-in. tests/test_cuda.py runs the real one."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from rlpipe.compute.capture import internals
from rlpipe.compute.capture.captured import Captured
from rlpipe.compute.capture.graph import Graph
from rlpipe.compute.capture.kernels import exact_kernels
from rlpipe.compute.capture.recording import Recording, Untraceable
from rlpipe.data import Batch
from tests.compute.helpers import CASES, learn, make
from tests.kit import same_weights


class StandIn:
    """As a real graph does, it has no effect while it captures, and replays kernels on the same memory."""

    def __init__(self):
        self.generators, self.kernels = [], []

    def register_generator_state(self, generator):
        self.generators.append(generator)

    def replay(self):
        for kernel in self.kernels:
            kernel()


@contextmanager
def capturing(graph, **_):
    with internals.intercepting((recording := Recording())._record):
        yield
    recording.undo()
    assert recording.own_generators == graph.generators
    graph.kernels = [kernel for call in recording.calls() for kernel in exact_kernels(call)]


@pytest.fixture(autouse=True)
def graphs_on_the_cpu(monkeypatch):
    def capture(self, recording, batch, outputs, acts):
        assert not any(tensor.grad_fn for _, tensor in recording._made.values()), "it would pin the default stream"
        return Graph(lambda batch: self._function(self._argument, batch), recording, batch, self._device)

    monkeypatch.setattr(Captured, "_capture", capture)
    stand_ins = {"CUDAGraph": StandIn, "graph": capturing, "Stream": Mock(), "current_stream": Mock()}
    for name, value in (stand_ins | {"stream": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, value)


@pytest.mark.parametrize("case", CASES)
def test_updates_through_a_graph_are_the_plain_ones(case):
    graphed, plain = make(case, compile=False), make(case, tape=False)
    for step in range(4):
        ours, theirs = (learn(case, each, np.random.default_rng(step), 1 - step / 4) for each in (graphed, plain))
        assert ours == theirs
    assert same_weights(graphed.weights(), plain.weights())
    assert graphed.compute_backend.replays["updating"] == sum(step.steps for step in graphed.compute_backend.steps)


def test_a_graph_draws_new_noise_from_the_callers_generator_and_its_results_are_the_callers():
    def noisy(batch):
        return {"y": batch.x + torch.rand(2, generator=generator)}

    generator, batch = torch.Generator().manual_seed(1), Batch(x=torch.zeros(2))
    graph = Graph(noisy, Recording.rehearsal(noisy, batch), batch, torch.device("cpu"))
    found = [graph.on_tensors([("x", torch.full((2,), x))])["y"] for x in (1.0, 2.0)]
    generator.manual_seed(1)
    assert all(y.equal(noisy(Batch(x=torch.full((2,), x)))["y"]) for x, y in zip((1.0, 2.0), found, strict=True))


def test_a_tensor_on_another_device_is_refused_since_a_graph_would_freeze_it():
    def double(batch):
        return {"y": batch.x * 2}

    batch = Batch(x=torch.zeros(2))
    with pytest.raises(Untraceable, match="mul uses a tensor that is not on cuda:0"):
        Graph(double, Recording.rehearsal(double, batch), batch, torch.device("cuda:0"))


def test_a_capture_that_fails_gives_one_warning_and_the_plain_results(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("operation not permitted")))
    failed, plain = make("sac-continuous", compile=False), make("sac-continuous", tape=False)
    for step in range(3):
        for policy in (failed, plain):
            learn("sac-continuous", policy, np.random.default_rng(step))
    assert same_weights(failed.weights(), plain.weights())
    [warning] = caplog.messages
    assert "runs in plain torch" in warning and "not permitted" in warning
