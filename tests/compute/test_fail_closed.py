"""Capture against plain torch, on ordinary ways of reading a number that changes. Plain torch is the reference."""

import copy
import ctypes
import dataclasses
import enum
import functools
import math
import operator
import os
import random
import signal
import threading
import time
from argparse import Namespace
from collections import OrderedDict, defaultdict, namedtuple
from pathlib import Path
from types import ModuleType

import numpy as np
import pydantic
import pytest
import torch
from easydict import EasyDict
from torch import nn

from rlpipe import UsageError
from rlpipe.compute.capture import bytecode, recording
from rlpipe.data import Batch
from rlpipe.policy import DQNPolicy
from tests.compute.helpers import Taped

Pair = namedtuple("Pair", "beta other")


class Node:
    """Keeps its keys as Hydra's `DictConfig` does."""

    def __init__(self, **content):
        self.__dict__["content"] = content

    def __getattr__(self, name):
        return self.__dict__["content"][name]


class Forwarding:
    def __init__(self, values):
        self.values = values

    def __getattr__(self, name):
        return self.values[name]


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    beta: float


class Validated(pydantic.BaseModel, validate_assignment=True, extra="allow"):
    beta: float = 1.0


class Mode(enum.Enum):
    LOW, HIGH = 1.0, 3.0


class Scale(torch.autograd.Function):
    beta = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * Scale.beta


class Base:
    def inherited(self):
        return self.beta


class World(Base):
    """Holds one number in many places."""

    def __init__(self):
        self.args, self.easy, self.cfg = Namespace(), EasyDict(loss={}), Node(loss=Node())
        self.forwarding, self.validated, self.module = Forwarding({}), Validated(), ModuleType("settings")
        self.array, self.table, self.ordered = np.ones(1, np.float32), defaultdict(float), OrderedDict(a=1.0, b=2.0)
        self.shared, self.parameter = torch.from_numpy(self.array), nn.Parameter(torch.ones(()))
        self.native, self.local, self.objects = ctypes.c_double(), threading.local(), np.array([{}])
        self.cached, self.getter = functools.lru_cache(lambda: self.beta), operator.attrgetter("beta")
        self.without_grad = torch.no_grad()(lambda: self.beta)
        self.normal = torch.distributions.Normal(0.0, 1.0, validate_args=False)
        self.layer, self.square = nn.Linear(4, 4), torch.arange(16.0).view(4, 4).clone()
        self.sparse, self.rng, self.draw = torch.eye(4).to_sparse(), np.random.default_rng(0), random.Random(0).random

    def set(self, beta):
        self.beta = self.args.beta = self.easy.loss.beta = self.cfg.loss.content["beta"] = beta
        self.forwarding.values["beta"] = self.validated.beta = self.validated.extra = self.module.beta = beta
        self.array[0] = self.table["beta"] = self.native.value = self.local.beta = self.objects[0]["beta"] = beta
        self.parameter.beta = Scale.beta = beta
        self.pair, self.slotted, self.mode = Pair(beta, 0), Slotted(beta), Mode.HIGH if beta > 1 else Mode.LOW
        self.parameter.grad, self.normal.loc = torch.tensor(beta), torch.tensor(beta)
        self.layer.forward = lambda x: x * beta
        self.ordered.move_to_end(next(iter(self.ordered)))
        self.square.t_()
        self.cached.cache_clear()
        os.environ["RLPIPE_TEST_BETA"] = str(beta)
        Path("beta").write_text(str(beta))
        torch.save(torch.tensor(beta), "beta.pt")

    @property
    def doubled(self):
        return 2 * self.beta

    def __call__(self):
        return self.beta

    def inherited(self):
        return super().inherited() + 1


def imports(w, x):
    from tests.compute.test_fail_closed import Scale

    return x * Scale.beta


def catches_everything(w, x):
    try:
        return x * abs(id(w) > 0)
    except BaseException:
        return x * 0


def matches(w, x):
    match w.args:
        case Namespace(beta=beta):
            return x * beta


REPLAYED = {
    "attribute": lambda w, x: x * w.args.beta,
    "literal getattr": lambda w, x: x * getattr(w.args, "beta", 0) * hasattr(w, "beta"),
    "property": lambda w, x: x * w.doubled,
    "call": lambda w, x: x * w(),
    "super": lambda w, x: x * w.inherited(),
    "EasyDict": lambda w, x: x * w.easy.loss.beta * w.easy["loss"]["beta"],
    "__getattr__ of a dict": lambda w, x: x * w.forwarding.beta,
    "computed key": lambda w, x: sum(x * w.table[f"{name}ta"] for name in ["be"]),
    "order of keys": lambda w, x: x * next(iter(w.ordered.values())),
    "namedtuple": lambda w, x: x * w.pair.beta,
    "dataclass": lambda w, x: x * Slotted(w.slotted.beta).beta,
    "enum": lambda w, x: x * w.mode.value,
    "pydantic": lambda w, x: x * w.validated.beta,
    "pydantic's extra key": lambda w, x: x * w.validated.extra,
    "module": lambda w, x: x * w.module.beta,
    "arithmetic": lambda w, x: (x * math.sqrt(w.beta) * np.log(2.0)).mean(0),
    "array": lambda w, x: x * float(w.array[0]),
    "tensor on an array": lambda w, x: x * w.shared,
    "tensor's attribute": lambda w, x: x * w.parameter.beta,
    "transposed in place": lambda w, x: x @ w.square,
    "decorator": lambda w, x: x * w.without_grad(),
    "distribution": lambda w, x: w.normal.log_prob(x),
    "replaced forward": lambda w, x: w.layer(x),
    "own backward": lambda w, x: Scale.apply(x),
}
PLAIN = {
    "computed name": lambda w, x: sum(x * getattr(w.args, f"{name}ta") for name in ["be"]),
    "calls getattr": lambda w, x: x * getattr(w.args, "be" + "ta"[: len(x)]),
    "calls vars": lambda w, x: x * vars(w.args)["beta"],
    "uses .__dict__": lambda w, x: x * w.cfg.loss.beta,
    "calls globals": lambda w, x: x * globals()["Scale"].beta,
    "calls eval": lambda w, x: x * eval("Scale.beta"),
    "uses .format": lambda w, x: x * float("{0.beta}".format(w)),  # noqa: UP030, UP032
    "a attrgetter": lambda w, x: x * w.getter(w),
    "calls operator.attrgetter": lambda w, x: x * operator.attrgetter("beta")(w),
    "a _lru_cache_wrapper": lambda w, x: x * w.cached(),
    "a c_double": lambda w, x: x * w.native.value,
    "a _local": lambda w, x: x * w.local.beta,
    "a ndarray": lambda w, x: x * w.objects[0]["beta"],
    "a Generator": lambda w, x: x * w.rng.random(),
    "a Random": lambda w, x: x * w.draw(),
    "calls time.time": lambda w, x: x * (time.time() > 0),
    "it calls": lambda w, x: x * float(Path("beta").read_text()),
    "torch.serialization.load": lambda w, x: x * torch.load("beta.pt"),
    "world.array keeps changing": lambda w, x: x * torch.from_numpy(w.array).add_(1),
    "from a NumPy array": lambda w, x: x * torch.as_tensor(w.array),
    "Tensor.grad": lambda w, x: x * w.parameter.grad,
    "not a plain, dense tensor": lambda w, x: w.sparse @ x.T,
    "not dense": lambda w, x: x * x.detach().to_sparse().to_dense(),
    "it ": lambda w, x: x * copy.copy(w.args).beta,
    "IMPORT_": imports,
    "calls id": catches_everything,
    "MATCH_CLASS": matches,
}
"""By a part of the reason that the log must give."""
EITHER = {"environment": lambda w, x: x * float(os.environ["RLPIPE_TEST_BETA"])}
HABITS = REPLAYED | PLAIN | EITHER


@pytest.fixture(autouse=True)
def own_variable(monkeypatch):
    monkeypatch.setenv("RLPIPE_TEST_BETA", "")


def results(call, habits, seed):
    """Losses and gradients of a small random network, over calls between which the number changes twice."""
    torch.manual_seed(seed)
    world, found = World(), []
    network = nn.Sequential(nn.Linear(3, 4), [nn.Tanh(), nn.ELU(), nn.LayerNorm(4), nn.Dropout(0.3)][seed % 4])

    def loss(batch):
        hidden = network(batch.x)
        value = sum(habit(world, hidden).square().mean() for habit in habits)
        return {"loss": value.detach(), "grad": torch.autograd.grad(value, network[0].weight)[0]}

    for step in range(6):
        if step % 2 == 0:
            world.set(1.0 + step)
        found.append({name: each.tolist() for name, each in call(loss, Batch(x=torch.randn(5, 3))).items()})
    return found


def plainly(function, batch):
    return function(batch)


@pytest.mark.parametrize("name", REPLAYED)
def test_what_is_understood_is_replayed_and_followed(name):
    taped = Taped()
    assert results(taped.on_tensors, [HABITS[name]], 0) == results(plainly, [HABITS[name]], 0)
    assert (taped.reports, taped.replays) == ([], 6)


@pytest.mark.parametrize("name", PLAIN)
def test_anything_else_runs_in_plain_torch_and_is_named(name):
    taped = Taped()
    assert results(taped.on_tensors, [HABITS[name]], 0) == results(plainly, [HABITS[name]], 0)
    assert taped.replays == 0 and name in taped.reports[0]


@pytest.mark.parametrize("seed", range(16))
def test_random_mixtures_equal_plain_torch(seed):
    rng = random.Random(seed)
    habits = [*rng.sample(list((REPLAYED | EITHER).values()), 3), *rng.sample(list(PLAIN.values()), seed % 3 // 2)]
    rng.shuffle(habits)
    assert results(Taped().on_tensors, habits, seed) == results(plainly, habits, seed)


def test_an_unknown_opcode_runs_in_plain_torch(monkeypatch):
    monkeypatch.setattr(bytecode, "_ATTRIBUTE", set())
    taped = Taped()
    assert taped.on_tensors(lambda batch: {"y": batch.x * 2}, Batch(x=torch.ones(1)))["y"] == 2
    assert taped.replays == 0 and "does not follow, LOAD_ATTR" in taped.reports[0]


def test_effects_before_and_after_an_obstacle_happen_once(capsys):
    seen, batch = [], Batch(x=torch.ones(1))

    def prints(batch):
        seen.append(batch.x.add_(1))
        print("called")
        return {"y": batch.x}

    Taped().on_tensors(prints, batch)
    assert (len(seen), batch.x.item(), capsys.readouterr().out) == (1, 2, "called\n")


def test_a_signal_during_a_recording_is_handled_and_is_no_part_of_the_function(monkeypatch):
    times, taped = [], Taped()
    # As part of the recorder, this is not followed. It sends the signal while a kernel is being recorded.
    space = {"__package__": recording.__package__, "signal": signal}
    monkeypatch.setattr(recording, "_has_dynamic_shape", eval("lambda *_: signal.raise_signal(signal.SIGUSR1)", space))
    before = signal.signal(signal.SIGUSR1, lambda *_: times.append(time.time()))
    try:
        taped.on_tensors(lambda batch: {"y": batch.x * 2}, Batch(x=torch.ones(1)))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert times and (taped.replays, taped.reports) == (1, [])


def test_a_lazy_layer_is_refused_with_the_remedy():
    with pytest.raises(UsageError, match=r"Sequential\.0\.weight belongs to a lazy layer.*example input"):
        DQNPolicy({}, nn.Sequential(nn.LazyLinear(2)))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, k, alpha: x * x.new([k]),
        lambda x, k, alpha: x * torch.tensor(data=[k]),
        lambda x, k, alpha: x[:, [k, k]],
        lambda x, k, alpha: x.tensor_split(k[None], dim=1)[0].sum(1),
        lambda x, k, alpha: x * (2 if alpha.requires_grad else 1),
    ],
)
def test_what_torch_reads_from_a_tensor_without_a_kernel_is_not_replayed_stale(read):
    k, alpha, taped = torch.tensor(1), torch.zeros(()), Taped()
    batch = Batch(x=torch.arange(8.0).view(2, 4))

    def function(batch):
        return {"y": read(batch.x, k, alpha)}

    for step in range(3):
        k.fill_(1 + step)
        alpha.requires_grad_(step == 1)
        assert taped.on_tensors(function, batch)["y"].tolist() == function(batch)["y"].tolist()
