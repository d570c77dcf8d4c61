"""What people put in their own models: a tape repeats it faithfully, or refuses it."""

import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from rlpipe.data import Batch
from tests.compute.helpers import Taped

LIBRARY = torch.library.Library("tests", "DEF")
LIBRARY.define("relu(Tensor self) -> Tensor")
LIBRARY.impl("relu", lambda x: x + 7, "CPU")


def assigned(x):
    y = torch.zeros_like(x)
    y[:, torch.tensor([2, 0])] = x[:, :2]
    y[0] = 0.5
    y[x > 1] = 3
    y[1:, 1] += x[:-1, 3]
    return y.transpose_(0, 1)


def in_lists(x):
    parts = [torch.ones(4), torch.ones(4)]
    torch._foreach_add_(parts, [x[0, 0].detach(), x[1, 1].detach()])
    return x * parts[0] + parts[1] * 2


def codes(x):
    return (x.detach().abs() * 2).long().clamp(max=4)


def layers():
    """Each takes `[3, 5, 4]`."""
    lstm, gru = nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(4, 3)
    attention, table = nn.MultiheadAttention(4, 2, batch_first=True), nn.Embedding(5, 2, padding_idx=0)
    return {
        "lstm": lambda x: lstm(x)[0],
        "gru": lambda x: gru(x)[0],
        "attention": lambda x: attention(x, x, x, attn_mask=torch.ones(5, 5).triu(1).bool())[0],
        "transformer": nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        "embedding": lambda x: table(codes(x)) * x[..., None],
        "rrelu": nn.RReLU(),
        "prelu": nn.PReLU(),
        "in place": nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(inplace=True), nn.Linear(4, 4), nn.Dropout(0.5, True)),
        "norms": nn.Sequential(nn.GroupNorm(1, 5), nn.InstanceNorm1d(5, track_running_stats=True), nn.RMSNorm(4)),
        "spectral": nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        "pools": nn.Sequential(nn.Conv1d(5, 2, 2, padding=2), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(2)),
        "resize": lambda x: functional.interpolate(functional.pad(x, (1, 2), "replicate"), scale_factor=2),
        "ranks": lambda x: x.topk(2).values + x.sort(1).values[..., :2] + x.max(2, True).values + x.min(),
        "moments": lambda x: x.std(1, keepdim=True) + x.var() + x.norm(dim=0) + x.logsumexp(0) + x.prod(0).detach(),
        "powers": lambda x: 2**x + x**3 + x.abs().rsqrt() + 1 / x + x.softmax(0) + x % 0.7 + x.sign(),
        "products": lambda x: torch.einsum("abc,adc->abd", x, x) + x[0, :, :1] @ x[1, :1, :1].expand(1, 5),
        "expanded": lambda x: x[:1, :1].expand(3, 5, 4).sum(1) + x.flip(0).roll(1, 1).repeat(1, 2, 1).mean(),
        "scalars": lambda x: x[0, 0, 0].sum() * x[:1, :1, :1].mean(0) + x[0, 0, 1].log_softmax(0),
        "indices": lambda x: x[torch.arange(3), x.argmax(1)[:, 0]] + x[0, 0, 0].gather(0, codes(x)[0, 0] * 0),
        "integers": lambda x: x * codes(x).ge_(1.5) + (codes(x).to(torch.uint8) - 3) + codes(x).int().sum(0),
        "limits": lambda x: x.double().clamp(x.mean(), x.amax(0)).float() + x.half() + x[:, :0].sum(),
        "noise": lambda x: functional.gumbel_softmax(x, hard=True) + torch.randn_like(x) * torch.randint(3, (4,)),
        "assigned": assigned,
        "lists": in_lists,
        "namesake": lambda x: x * torch.ops.tests.relu(x.detach()),
    }


def with_gradients(layers, batch):
    results = {}
    for name, layer in layers.items():
        results[name] = layer(x := batch.x.clone().requires_grad_())
        results[f"{name} gradient"] = torch.autograd.grad(results[name].sin().sum(), x)[0]
    return results


def seeded(seed, function, *arguments):
    torch.manual_seed(seed)
    return function(*arguments)


def assert_faithful(tapes, names):
    ours, theirs = ({name: made[name] for name in names} for made in (seeded(0, layers), seeded(0, layers)))
    for seed in range(3):
        batch = Batch(x=seeded(seed, torch.randn, 3, 5, 4))
        found = seeded(seed, tapes.on_tensors, partial(with_gradients, ours), batch)
        assert_close(found, seeded(seed, with_gradients, theirs, batch), rtol=1e-3, atol=1e-3)
    assert (tapes.replays, tapes.reports) == (3, [])


@pytest.mark.parametrize("name", list(layers()))
def test_a_tape_repeats_each_layer(name):
    assert_faithful(Taped(), [name])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_so_does_a_compiled_one():
    assert_faithful(Taped(compiles=True), layers())


def test_acting_repeats_each_layer():
    ours, theirs, tapes = seeded(0, layers), seeded(0, layers), Taped()

    @torch.no_grad()
    def act(layers, batch):
        return {name: layer(batch.x) for name, layer in layers.items()}

    for seed in range(3):
        x = seeded(seed, torch.randn, 3, 5, 4)
        found = seeded(seed, tapes.on_arrays, partial(act, ours), Batch(x=x.numpy()))
        expected = {name: tensor.numpy() for name, tensor in seeded(seed, act, theirs, Batch(x=x)).items()}
        assert tapes.replays == seed + 1
        assert_close(found, expected, rtol=1e-3, atol=1e-3)
