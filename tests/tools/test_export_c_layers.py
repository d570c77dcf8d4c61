"""A user's own model in C: each operation against torch's, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from rlpipe import TrainedPolicy, UsageError
from rlpipe.envs import EnvDescription
from rlpipe.model import Gaussian
from rlpipe.policy import PPOPolicy
from rlpipe.tools.export.c.formulas import ELEMENTWISE, PREDICATES
from tests.tools.compiled import Compiled, needs_cc

pytestmark = needs_cc

SIZE = 12


class Probe(nn.Module):
    """Its action is all that `function(obs, *layers)` returns."""

    def __init__(self, function, *layers, critic=lambda x: x[:, 0]):
        super().__init__()
        self.function, self.layers, self.critic = function, nn.ModuleList(layers), critic
        self.log_std = nn.Parameter(torch.zeros(()))

    def forward(self, obs):
        results = self.function(obs, *self.layers)
        parts = results if isinstance(results, list | tuple) else [results]
        return Gaussian(torch.cat([x.reshape(1, -1).float() for x in parts], 1), self.log_std), self.critic(obs)


def served(model):
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.4, generator=generator)
    for name, tensor in model.named_buffers():
        if name.endswith("running_var"):
            tensor.abs_().add_(0.5)
    size = model.eval()(torch.zeros(1, SIZE))[0].mean.shape[1]
    env = EnvDescription(None, spaces.Box(-4, 4, (SIZE,)), spaces.Box(-np.inf, np.inf, (size,)))
    return TrainedPolicy(PPOPolicy({"tape": False, "cuda": False}, model), env)


def compare(model, level="-O0"):
    policy = served(model)
    compiled, rows = Compiled(policy, level), np.random.default_rng(0).uniform(-4, 4, (12, SIZE)).astype(np.float32)
    rows[0] = rows[0].round()  # with ties, and values on thresholds
    for obs in rows:
        compiled.check([obs], policy.act(obs.copy()))
        assert (compiled.inputs[0] == obs).all()
    return compiled


def grid(x):
    return x.view(1, 3, 4)


def positive(x):
    return x.abs() + 0.5


def place(x, count):
    return (x.abs() * 100).long() % count


def unary(names, argument=lambda x: x):
    return {name: lambda x, name=name: getattr(torch, name)(argument(x)) for name in names.split()}


def binary(names, convert=lambda x: x):
    return {
        name: lambda x, name=name: getattr(torch, name)(
            convert(x[:, :6]), convert(x[:, 6:].round() + 0.5).where(x[:, :6] > -2, convert(x[:, :6]))
        )
        for name in names.split()
    }


FORMULAS = {
    **unary("abs atan ceil cos erf floor neg relu round sigmoid sign sin tanh trunc"),
    **unary("acos asin atanh cosh exp expm1 sinh tan", lambda x: x / 5),
    **unary("log log10 log1p log2 reciprocal rsqrt sqrt", positive),
    **unary("logical_not", torch.relu),
    **unary("isnan", torch.log),
    **binary("atan2 div eq floor_divide fmod ge gt le lt maximum minimum mul ne remainder"),
    **binary("logical_and logical_or", torch.relu),
    **binary("bitwise_and bitwise_or bitwise_xor", torch.Tensor.long),
    **{name: getattr(functional, name) for name in ("gelu", "hardsigmoid", "hardswish", "mish", "silu")},
    "add": lambda x: x.add(x.sin(), alpha=2),
    "addcdiv": lambda x: x.addcdiv(x.sin(), positive(x), value=2),
    "addcmul": lambda x: x.addcmul(x.sin(), x.cos(), value=2),
    "celu": lambda x: functional.celu(x, 0.7),
    "clamp": lambda x: torch.cat([x.clamp(-1, 2), x.clamp(min=-1), x.clamp(max=2), x.clamp(x.sin(), x.cos())]),
    "clamp_max": lambda x: x.clamp_max(1),
    "clamp_min": lambda x: x.clamp_min(1),
    "div with rounding_mode=floor": lambda x: x.long().div(-2, rounding_mode="floor"),
    "div with rounding_mode=trunc": lambda x: x.div(1.5, rounding_mode="trunc"),
    "elu": functional.selu,
    "gelu with approximate=tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "hardtanh": lambda x: functional.relu6(2 * x),
    "leaky_relu": lambda x: functional.leaky_relu(x, 0.2),
    "lerp": lambda x: x.lerp(x.sin(), 0.3),
    "log_sigmoid_forward": functional.logsigmoid,
    "masked_fill": lambda x: x.masked_fill(~(x > 1), 7),
    "pow": lambda x: x**2 / 4 + 1.2**x,
    "_prelu_kernel": lambda x: functional.prelu(x, torch.linspace(0, 1, SIZE)),
    "rsub": lambda x: torch.rsub(x, 1, alpha=2),
    "softplus": lambda x: functional.softplus(x, 2, 3),
    "sub": lambda x: x.sub(x.sin(), alpha=2),
    "threshold": lambda x: functional.threshold(x, 1, -3),
    "where": lambda x: torch.where(x > 0, x.sin(), -1),
}


def test_each_formula_is_torchs():
    assert FORMULAS.keys() == ELEMENTWISE.keys() | PREDICATES.keys()
    compare(Probe(lambda x: [function(x) for function in FORMULAS.values()]))


def reductions(x):
    x = grid(x)
    results = [x.sum(1), x.sum(), x.mean((1, 2), True), (x / 3).prod(2), x.amax((0, 1)), x.amin(-1), x.max(), x.min()]
    results += [*x.max(1), *x.min(2, True), x.argmax(2), x.long().argmin(1), (x > 0).sum(2), (x > 2).any(1)]
    results += [(x > -2).all(2), x.var(1), x.std((1, 2), correction=0), x.norm(dim=2), x.norm(1, 1)]
    return [*results, x.softmax(1), (x * 100).softmax(2), x.log_softmax(2), functional.normalize(x, dim=2)]


def shapes(x):
    padded = functional.pad(grid(x), (1, 2, 0, 1), value=3)
    joined = torch.cat([grid(x).mT.flatten(1), x[:, :0], x[:, 1::3].long(), torch.ones(1, 2)], 1)
    return [padded, joined, torch.stack([x, -x], -1), grid(x).repeat(2, 1, 2, 3), x[..., None].expand(1, SIZE, 2)]


def indexing(x):
    rows, columns, cube = place(x[0, :2], 3), place(x[0, 2:4], 4), x.view(2, 2, 3)
    results = [grid(x)[:, rows], grid(x)[:, rows - 3, columns], cube[rows % 2, :, rows], x[:, [3, 1]]]
    results += [x.index_select(1, columns), grid(x).gather(1, place(grid(x)[:, :2, :3], 3))]
    return [*results, torch.ones(4)[columns], torch.arange(4.0)[columns]]


def products(x):
    square = grid(x / 4) @ grid(x / 4).mT
    results = [square, square[0] @ x[0, :3], torch.baddbmm(x[0, :3], square, square / 4)]
    return [*results, torch.einsum("bij,bik->bjk", grid(x / 4), square)]


def in_place(x):
    out, table = torch.zeros_like(x), torch.arange(4.0)
    before = x[:, :4] + table
    table.mul_(2)
    out[:, 2:6] = before * table
    out[:, ::2] += x[:, :6]
    out[:, 7].fill_(3)
    kept = out.tanh()
    out[:, :3].zero_()
    x.mul_(0.5)
    return [out, kept, x, torch.empty(1, SIZE).copy_(x), x.new_full((2,), 4), x.clone().t_().relu_()]


def reuse(x):
    """Results that must not overwrite their source: it is read again, in another order, or broadcast."""
    a, b, c = x.sin(), x[:, :9].cos().view(3, 3), x.tanh()
    return [a.exp() + a, b + b.T, c[:, :1] + x, x.sigmoid()[:, 1:] * 2]


def types(x):
    wide = (x.double() + 1e9).clone()
    narrow = torch.full_like(x, 2**24).sub_(torch.full((1,), 2**24 + 0.25, dtype=torch.float64))
    flags = (x > 0) + (x > 1)
    return [wide - 1e9, narrow + x, x.half(), (x * 1e-6).half().float() * 1e6, x.to(torch.int8) * 3, ~x.int(), flags]


@pytest.mark.parametrize("function", [reductions, shapes, indexing, products, in_place, reuse, types])
@pytest.mark.parametrize("level", ["-O0", pytest.param("-O2", marks=pytest.mark.slow)])
def test_operations_are_torchs(function, level):
    compare(Probe(function), level)


def sequence(*layers):
    return Probe(lambda x, network: network(x), nn.Sequential(*layers))


MODELS = {
    "norms": lambda: sequence(
        nn.BatchNorm1d(SIZE),
        nn.Linear(SIZE, 8, bias=False),
        nn.LayerNorm(8),
        nn.Dropout(0.5),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        nn.RMSNorm(8),
        nn.Unflatten(1, (4, 2)),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4, affine=False),
        nn.LayerNorm((4, 2), elementwise_affine=False),
    ),
    "1d convolutions": lambda: sequence(
        nn.Unflatten(1, (1, SIZE)),
        nn.Conv1d(1, 4, 3, padding=2, dilation=2),
        nn.MaxPool1d(3, 2, 1),
        nn.Conv1d(4, 6, 2, stride=2, padding=1, groups=2, bias=False),
        nn.AvgPool1d(2, padding=1),
    ),
    "a 2d convolution": lambda: sequence(nn.Unflatten(1, (1, 3, 4)), nn.Conv2d(1, 2, (2, 3), padding=(1, 0))),
    "embedding": lambda: Probe(lambda x, table: table(place(x, 5)), nn.Embedding(5, 3, padding_idx=0)),
    "lstm": lambda: Probe(lambda x, net: net(grid(x))[0], nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: Probe(lambda x, net: net(grid(x))[0], nn.GRU(4, 3, batch_first=True)),
    "transformer": lambda: Probe(lambda x, net: net(grid(x)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "a critic with no C form": lambda: Probe(torch.tanh, critic=lambda x: x.cumsum(1)[:, 0] + torch.rand(1)),
    "a constant action": lambda: Probe(torch.ones_like),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_layers_are_torchs(make):
    compare(make())


def test_an_index_or_an_integer_out_of_range_is_a_fault():
    compiled = Compiled(served(Probe(lambda x, table: table(x[:, 0].long()), nn.Embedding(5, 3))))
    assert [compiled([first] * SIZE) for first in (0, 4, 5, -1, 2.0**32, 1e30)] == [0, 0, 3, 3, 3, 3]
    compiled = Compiled(served(Probe(lambda x: 7 // (x[:, :1].long() + 1))))
    assert [compiled([first] * SIZE) for first in (1, -1)] == [0, 3]


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, SIZE))

    def forward(self, x):
        self.total[:, :1] = x[:, :1]
        return self.total * 2


class Remembers(nn.Module):
    last = 0

    def forward(self, x):
        self.last = x + self.last + 1
        return self.last


REFUSED = {
    "it branches on a tensor's values": lambda: Probe(lambda x: x if x.sum() > 0 else -x),
    "or takes a shape from them": lambda: Probe(lambda x: x[x > -9]),
    "Tensor.numpy takes values out of torch": lambda: Probe(lambda x: torch.tensor(np.tanh(x.numpy()).tolist())),
    "it uses cumsum, sort, for which there is no C form": lambda: Probe(lambda x: x.sort()[0] + x.cumsum(1)),
    "it uses randn,": lambda: Probe(lambda x: x + torch.randn(SIZE)),
    "it uses round with decimals=1,": lambda: Probe(lambda x: x.round(decimals=1)),
    "it uses addmm with beta=2,": lambda: Probe(lambda x: torch.addmm(x[:, :1], x, x.T, beta=2)),
    "it uses result 2 of max_pool2d_with_indices,": lambda: Probe(
        lambda x: functional.max_pool1d(x, 2, return_indices=True)
    ),
    "with torch.bfloat16": lambda: Probe(lambda x: x.bfloat16()),
    "it views torch.float32 as torch.int32": lambda: Probe(lambda x: x.view(torch.int32)),
    "it reads a tensor that it changes from call to call": lambda: sequence(Counts()),
    "it computes something else at each call": lambda: sequence(Remembers()),
}


@pytest.mark.parametrize(("reason", "make"), REFUSED.items(), ids=REFUSED)
def test_what_has_no_c_form_is_refused_by_name(reason, make):
    policy = served(make())
    with pytest.raises(UsageError, match=f"Probe cannot be exported to C: .*{reason}"):
        policy.export("new/policy.c")
    assert not Path("new").exists()
