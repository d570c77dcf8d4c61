"""CUDA graphs and streams, on the stand-in for a GPU. tests/test_cuda.py runs the real ones."""

import gc
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from rlpipe.compute.capture.graph import Graph
from rlpipe.compute.capture.recording import Recording, Untraceable
from rlpipe.data import Batch
from rlpipe.data.batch import holds_tensors
from rlpipe.framework import Task
from rlpipe.recipes import pipeline
from tests.compute import hazards
from tests.compute.helpers import CASES, learn, make
from tests.kit import build, same_weights

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.slow_after_first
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


@pytest.mark.parametrize(("is_foreseen", "reason"), [(True, "it waits for the GPU"), (False, "during capture")])
def test_a_capture_that_fails_gives_one_warning_and_leaves_the_gpu_as_it_was(gpu, caplog, is_foreseen, reason):
    gpu.notices_syncs = is_foreseen
    hazards.check_that_it_learns_as_in_torch(partial(hazards.Noisy, 3, 2))
    [warning] = caplog.messages
    assert "runs in plain torch" in warning and reason in warning
    assert gpu.capture_began.is_set() != is_foreseen
    assert torch.cuda.current_stream() is gpu.default_stream and gpu.default_stream.waited_for
    assert not (gpu.locked_generators or gpu.pools_in_use or gpu.sync_mode) and gc.isenabled()


def test_a_graph_keeps_its_cublas_workspace_when_others_are_destroyed():
    hazards.check_that_a_graph_outlives_others()


def test_the_garbage_collector_destroys_no_old_graph_during_a_capture(stack):
    stack.callback(gc.set_threshold, *gc.get_threshold())
    gc.set_threshold(0)  # the first policy's graph then lives until the stand-in collects garbage
    assert [hazards.replays_of_a_policy_that_is_then_dropped() for _ in range(2)] == [1, 1]


class CudnnLSTM(nn.LSTM):
    def flatten_parameters(self):
        """As `torch._cudnn_rnn_flatten_weight` does: move the weights into one new buffer, at each call."""
        with torch.no_grad():
            buffer = torch.cat([each.flatten() for each in self._flat_weights])
            for each, part in zip(
                self._flat_weights, buffer.split([x.numel() for x in self._flat_weights]), strict=True
            ):
                each.set_(part.view_as(each))


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


@pytest.mark.parametrize("tape", [True, False])
@pytest.mark.parametrize("model", [partial(hazards.Flattening, CudnnLSTM), partial(Clamping, 3, 2)])
def test_a_model_that_moves_its_parameters_learns_in_plain_torch(model, tape, caplog):
    assert hazards.check_that_it_learns_as_in_torch(model, tape=tape).compute.replays["updating"] == 0
    assert ("flatten_parameters" in caplog.text) == tape


@pytest.mark.usefixtures("backward_on_another_thread")
def test_what_a_custom_backward_reads_is_watched(monkeypatch):
    hazards.check_that_a_backward_is_watched(monkeypatch)


@pytest.mark.parametrize("storage", ["auto", "device"])
def test_under_async_mode_acting_has_its_own_stream_and_is_captured_while_the_learner_waits(gpu, storage, caplog):
    def learning_slowly(ctx):
        assert holds_tensors(ctx.trajectories) == (storage == "device")
        if ctx.total_step == 0:  # the next rollout is the first that is not random
            gpu.other_thread_is_busy = True
            gpu.capture_began.wait(0.3)
            gpu.other_thread_is_busy = False

    cfg, policy = build("dqn", {"policy.random_collect_size": 8, "policy.storage": storage, "async_mode": True})
    cfg.policy.eval.evaluator.eval_freq = 0
    with Task().start() as task:
        for each in pipeline(cfg, policy, middleware=[learning_slowly]):
            task.use(each)
        task.run(3)
    streams = dict(gpu.replays)
    assert len(gpu.replays) == 2 and "plain torch" not in caplog.text
    assert streams["MainThread"] is gpu.default_stream is not streams["rlpipe-collect"]
    assert streams["rlpipe-collect"].waited_for.count(gpu.default_stream) >= 3  # for each copy of the weights
