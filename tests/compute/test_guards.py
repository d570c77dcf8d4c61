"""A tape never changes a result: what its function depends on is followed, or it gives way to plain torch."""

import itertools
import logging
import math
import random
import shutil
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from rlpipe.data import Batch
from rlpipe.framework import Task, current_task
from rlpipe.policy import DQNPolicy, PPOPolicy
from rlpipe.recipes import pipeline
from rlpipe.utils import set_pkg_seed
from tests.compute.helpers import Taped, learn, make
from tests.kit import build, run, same_weights
from tests.policy.helpers import ValueIsObs

ONES = Batch(x=torch.ones(2))
GLOBAL = 1.0


class Reader(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.number, self.tensor, self.array = 1.0, torch.ones(()), np.ones(1)
        self.nested, self.unread = SimpleNamespace(table={"key": [1.0]}), 0
        self.layers = nn.Sequential(nn.LeakyReLU(1.0))

    def forward(self, batch):
        numbers = (
            self.number,
            self.shared,
            GLOBAL,
            float(self.array[0]),
            getattr(self, "new", 1),
            self.nested.table["key"][-1],
        )
        return {"y": -self.layers(-batch.x) * self.tensor * math.prod(numbers) * (1 + current_task().ctx.env_step)}


DOUBLINGS = {
    "number": lambda model, patch: setattr(model, "number", 2.0),
    "new attribute": lambda model, patch: setattr(model, "new", 2.0),
    "class attribute": lambda model, patch: patch.setattr(Reader, "shared", 2.0),
    "global": lambda model, patch: patch.setitem(globals(), "GLOBAL", 2.0),
    "array": lambda model, patch: model.array.fill(2),
    "nested": lambda model, patch: model.nested.table["key"].append(2.0),
    "tensor": lambda model, patch: setattr(model, "tensor", torch.tensor(2.0)),
    "tensor's data": lambda model, patch: setattr(model.tensor, "data", torch.tensor(2.0)),
    "layer's option": lambda model, patch: setattr(model.layers[0], "negative_slope", 2.0),
    "new layer": lambda model, patch: model.layers.append(nn.LeakyReLU(2.0)),
    "context": lambda model, patch: setattr(current_task().ctx, "env_step", 1),
}


@pytest.mark.parametrize("change", DOUBLINGS)
def test_a_change_to_what_a_function_reads_is_recorded_anew(change, monkeypatch):
    model, taped = Reader(), Taped()
    with Task().start():
        results = [taped.on_tensors(model, ONES)["y"][0].item()]
        DOUBLINGS[change](model, monkeypatch)
        results += [taped.on_tensors(model, ONES)["y"][0].item() for _ in range(2)]
    assert (results, taped.replays, taped.reports) == ([1, 2, 2], 3, [])


def test_what_a_function_does_not_read_may_change_freely():
    model, taped = Reader(), Taped()
    for model.unread in range(20):
        taped.on_tensors(model, ONES)
    assert (taped.replays, taped.history.changes) == (20, 0)


def test_a_number_that_keeps_changing_is_followed_in_plain_torch():
    taped = Taped()
    results = [taped.on_tensors(lambda batch, n=n: {"y": batch.x * n}, ONES)["y"][0].item() for n in range(9)]
    assert results == list(range(9))
    assert taped.replays == 5 and "keeps changing" in taped.reports[0]


def test_acting_on_ever_new_batch_sizes_does_not_keep_recording():
    taped = Taped()
    for size in [*range(1, 30)] * 2:
        assert taped.on_arrays(lambda batch: {"y": batch.x * 2}, Batch(x=np.ones(size)))["y"].tolist() == [2] * size
    assert taped.replays == 20 and "the shape of its batch keeps changing" in taped.reports[0]


def test_a_train_method_that_runs_between_epochs_is_followed():
    class Noisy(ValueIsObs):
        noise = 0.0

        def train(self, mode=True):
            self.noise += 0.1 * mode
            return super().train(mode)

        def forward(self, obs):
            return super().forward(obs + self.noise)

    def trained(tape):
        cfg, _ = build("ppo", {"policy.tape": tape, "policy.learn.epoch_per_collect": 3})
        run(*pipeline(cfg, policy := PPOPolicy(cfg.policy, Noisy())))
        return policy.weights()

    assert same_weights(trained(True), trained(False))


@pytest.mark.parametrize("change", sorted(DOUBLINGS.keys() - {"new attribute", "tensor's data", "new layer"}))
def test_a_change_to_data_is_followed_even_within_a_period(change, monkeypatch):
    model, taped, period = Reader(), Taped(), object()
    with Task().start():
        results = [taped.on_tensors(model, ONES, period=period)["y"][0].item() for _ in range(2)]
        DOUBLINGS[change](model, monkeypatch)
        results.append(taped.on_tensors(model, ONES, period=period)["y"][0].item())
    assert results == [1, 1, 2]


class Annealing(DQNPolicy):
    """What a copy of a bundled file may become: it keeps the declaration, and changes a number."""

    static_graph = True

    def loss(self, batch):
        loss, metrics = super().loss(batch)
        return self.weight * loss, metrics

    def build(self):
        super().build()
        self.weight = 1.0

    def learn(self, data, rng):
        if self.update.steps == 2:
            self.weight = 0.0
        yield from super().learn(data, rng)


class Freezing(DQNPolicy):
    def learn(self, data, rng):
        self.model.encoder.requires_grad_(self.update.steps < 2)
        yield from super().learn(data, rng)


@pytest.mark.parametrize("kind", [Annealing, Freezing])
def test_what_learn_changes_between_the_updates_of_one_iteration_takes_effect_at_once(kind):
    def trained(updates, **settings):
        torch.manual_seed(0)
        policy = kind({**settings, "model": {"obs_shape": 3, "action_shape": 2}})
        with updates(policy):
            return [learn("dqn", policy, np.random.default_rng(step)) for step in range(4)]

    assert trained(kind.learning) == trained(nullcontext, tape=False)


def test_a_number_that_a_way_of_acting_reads_is_followed():
    policy, inputs = make("td3-continuous"), Batch(obs=np.zeros((2, 3), np.float32))
    noisy = policy.collect_mode(inputs)["action"]
    policy.settings.collect.noise_sigma = 0.0
    quiet, greedy = policy.collect_mode(inputs)["action"], policy.eval_mode(inputs)["action"]
    assert quiet.tolist() == greedy.tolist() != noisy.tolist()
    assert policy.compute_backend.replays["acting"] == 3


def test_train_and_eval_mode_are_followed():
    layer, taped = nn.Dropout(1.0), Taped()
    results = [taped.on_tensors(lambda b: {"y": layer(b.x)}, ONES)["y"][0] for layer.training in (True, False, True)]
    assert (results, taped.replays) == ([0, 1, 0], 3)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.rng, self.counter = 0, [], np.random.default_rng(0), itertools.count(1)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("average", torch.zeros(2))

    def counts(self, batch):
        self.calls += 1
        return batch.x / self.calls

    def counts_rarely_and_reads_a_value(self, batch):
        self.calls += 1
        return batch.x * (self.calls > 5) * batch.x.sum().item()

    def appends(self, batch):
        self.seen.append(batch.x)
        return batch.x * len(self.seen)

    def iterates(self, batch):
        return batch.x * next(self.counter)

    def draws_from_its_generator(self, batch):
        return batch.x * (self.rng.random() < 0.2)

    def draws_from_random(self, batch):
        return batch.x * (random.random() < 0.2) + (np.random.rand() < 0.2)

    def replaces_a_buffer(self, batch):
        self.average = 0.9 * self.average + 0.1 * batch.x
        return batch.x - self.average

    def lists_tensors(self, batch):
        return batch.x * torch.tensor([batch.x.min(), batch.x.max()])

    def lists_them_the_old_way(self, batch):
        return batch.x * torch.Tensor([batch.x.min(), batch.x.max()])

    def branches(self, batch):
        self.average.add_(torch.rand(2, generator=self.generator))
        return self.average * 2 if self.average.sum() > 3 else batch.x

    def sets_a_new_attribute(self, batch):
        self.last = batch.x + getattr(self, "last", 0)
        return self.last

    def reseeds(self, batch):
        return batch.x * torch.rand(2, generator=torch.Generator().manual_seed(1))

    def restores_the_random_state(self, batch):
        with torch.random.fork_rng():
            noise = torch.rand(2)
        return batch.x + noise - torch.rand(2)

    def changes_its_batch(self, batch):
        return batch.x.mul_(2) + 0


@pytest.mark.parametrize("habit", [name for name in vars(Stateful) if not name.startswith("_")])
def test_what_a_tape_would_freeze_runs_exactly_as_in_plain_torch(habit):
    def results(call):
        set_pkg_seed(0)
        forward, batches = getattr(Stateful(), habit), [Batch(x=torch.full((2,), 1.0 + n)) for n in range(12)]
        return [(call(lambda b: {"y": forward(b)}, each)["y"].tolist(), each.x.tolist()) for each in batches]

    taped = Taped()
    assert results(taped.on_tensors) == results(lambda function, batch: function(batch))
    assert taped.replays == 0 and taped.reports


@pytest.mark.parametrize("add", ["register_forward_hook", "register_full_backward_hook", "weight"])
def test_a_hook_is_called_for_as_long_as_it_is_there(add, caplog):
    policy, calls = make("dqn"), []
    layer = policy.model.action_head[-1]
    learn("dqn", policy, np.random.default_rng(0))
    with (layer.weight.register_hook if add == "weight" else getattr(layer, add))(lambda *_: calls.append(1)):
        learn("dqn", policy, np.random.default_rng(1))
    learn("dqn", policy, np.random.default_rng(2))
    assert len(calls) == (2 if add == "register_forward_hook" else 1)
    assert policy.compute_backend.replays["updating"] == 2
    assert len(caplog.messages) == 1 and "has a hook" in caplog.text


def test_gradients_reach_what_was_computed_outside_the_loss():
    class Outside(DQNPolicy):
        def learn(self, data, rng):
            yield self.update(lambda batch: (batch.q.square().mean(), {}), Batch(q=self.model(data.obs)))

    torch.manual_seed(0)
    policy = Outside({}, nn.Linear(3, 2))
    assert learn("dqn", policy, np.random.default_rng(0))[0]["grad_norm"] > 0


@pytest.mark.parametrize("compiles", [False, True] if shutil.which("c++") else [False])
def test_a_users_model_and_algorithm_take_the_fast_path_and_one_line_says_so(compiles, caplog):
    class Network(nn.Linear):
        def forward(self, obs):
            return super().forward(obs).tanh()

    class Doubled(DQNPolicy):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return 2 * loss, metrics

    def trained(**settings):
        torch.manual_seed(0)
        policy = Doubled({**settings, "learn": {"batch_size": 20}}, Network(3, 2))
        for step in range(3):
            learn("dqn", policy, np.random.default_rng(step))
        return policy

    caplog.set_level(logging.INFO, "rlpipe.compute.backend")
    fast, plain = trained(compile=compiles), trained(tape=False)
    torch.testing.assert_close(fast.weights(), plain.weights(), rtol=1e-5 * compiles, atol=1e-6 * compiles)
    assert fast.compute_backend.replays["updating"] == 3
    assert [message.partition("thread, ")[2] for message in caplog.messages if "Updates" in message] == [
        "run as compiled C++" if compiles else "are replayed from a tape",
        "run in plain torch, because policy.tape is false",
    ]


def fail(*arguments):
    raise RuntimeError("torch has changed")


@pytest.mark.parametrize(
    "breakage",
    [
        lambda patch: patch.delattr("torch.utils._python_dispatch.TorchDispatchMode"),
        lambda patch: patch.setattr("torch.utils._python_dispatch._push_mode", fail),
        lambda patch: patch.setattr("rlpipe.compute.capture.internals.arguments", fail),
        lambda patch: patch.setattr("rlpipe.compute.capture.internals.writes_to_arguments", fail),
    ],
)
def test_if_torchs_private_api_fails_the_run_goes_on_in_plain_torch_with_one_warning(breakage, monkeypatch, caplog):
    taped, plain, tracer = make("dqn"), make("dqn", tape=False), sys.gettrace()
    breakage(monkeypatch)
    for step, policy in itertools.product(range(3), (taped, plain)):
        learn("dqn", policy, np.random.default_rng(step))
        policy.collect_mode(Batch(obs=np.zeros((2, 3)), eps=np.asarray(0.5)))
    assert same_weights(taped.weights(), plain.weights())
    assert len(caplog.messages) == 1 and "runs in plain torch" in caplog.text
    assert sys.gettrace() is tracer
