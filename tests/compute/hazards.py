"""Users' code that is at risk on a GPU. test_graph.py runs it on the stand-in, and test_cuda.py on a real one."""

import gc

import numpy as np
import torch
from torch import nn

from rlpipe.compute.backend import Compute
from rlpipe.compute.settings import ComputeOptions, UpdateSettings
from rlpipe.compute.update import UpdateStep
from rlpipe.data import Batch
from tests.compute.helpers import learn, make


class Flattening(nn.Module):
    def __init__(self, lstm=nn.LSTM):
        super().__init__()
        self.lstm = lstm(3, 2)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x)[0]


class Noisy(nn.Linear):
    def forward(self, x):
        mean = super().forward(x)
        return mean + torch.normal(mean.detach(), torch.ones_like(mean))


class ScaleGradient(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ScaleGradient.factor


class Scaled(nn.Linear):
    def forward(self, x):
        return ScaleGradient.apply(super().forward(x))


class Regression:
    """Fits a model's outputs to 0 with SGD, either through an update step or through torch alone."""

    def __init__(self, make_model, device="cpu", tape=True):
        torch.manual_seed(0)
        self.model = make_model()
        self.compute = Compute(self.model, ComputeOptions(device=device, tape=tape))
        self.batch = Batch(x=torch.randn(4, 3).to(self.compute.device))
        settings = UpdateSettings(optimizer="sgd", learning_rate=0.1, grad_clip_type=None)
        self.step = self.compute.activating(lambda: UpdateStep(self.model, settings))

    def loss(self, batch):
        return self.model(batch.x).square().mean(), {}

    def update(self, count):
        for _ in range(count):
            self.step(self.loss, self.batch)
        return self.model.state_dict()

    def update_in_torch(self, count):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for _ in range(count):
            optimizer.zero_grad()
            self.loss(self.batch)[0].backward()
            optimizer.step()
        return self.model.state_dict()


def check_that_it_learns_as_in_torch(make_model, device="cpu", tape=True):
    """Return the `Regression`, after updates inside and outside `frozen` blocks, where fewer checks are made."""
    expected, ours = Regression(make_model, device).update_in_torch(8), Regression(make_model, device, tape)
    ours.update(2)
    for _ in range(2):
        with ours.compute.frozen():
            weights = ours.update(3)
    torch.testing.assert_close(weights, expected)
    return ours


def check_that_a_graph_outlives_others(device="cpu"):
    def linear():
        return nn.Linear(3, 2)

    first = Regression(linear, device)
    first.update(1)
    for _ in range(33):  # torch has 32 streams
        Regression(linear, device).update(1)
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(first.update(1), Regression(linear, device).update_in_torch(2))
    assert first.compute.replays["updating"] == 2


def check_that_a_backward_is_watched(monkeypatch, device="cpu"):
    ours = Regression(lambda: Scaled(3, 2), device)
    before = {name: each.clone() for name, each in ours.update(2).items()}
    monkeypatch.setattr(ScaleGradient, "factor", 0.0)
    torch.testing.assert_close(ours.update(2), before, rtol=0, atol=0)
    assert ours.compute.replays["updating"] == 4


def replays_of_a_policy_that_is_then_dropped(device="cpu"):
    policy = make("dqn", device=device)
    learn("dqn", policy, np.random.default_rng(0))
    return policy.compute_backend.replays["updating"]
