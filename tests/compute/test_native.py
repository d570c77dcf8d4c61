"""Compiled tapes against torch, an operation at a time and an algorithm at a time."""

import itertools
import logging
import platform
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import rlpipe
from rlpipe import RunError
from rlpipe.compute.capture import compiler, lowering
from rlpipe.compute.capture.lowering.products import Known
from rlpipe.compute.capture.recording import Recording
from rlpipe.compute.capture.reuse import reuse_memory, temporaries
from rlpipe.compute.threads import torch_threads
from rlpipe.data import Batch
from rlpipe.policy import DQNPolicy
from tests.compute.helpers import CASES, Taped, experience, learn, make
from tests.compute.test_lowering import env_operations
from tests.compute.test_lowering import inputs as env_inputs
from tests.kit import same_weights

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


def operations(batch):
    """All that is lowered, forwards and backwards. `x` and `y` are `[5, 9, 4]`."""
    x, y, flags, index = batch.x, batch.y, batch.flags, batch.index
    x = x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    matrix, row = x[:, :, 1], y[0, :, :1]
    smooth = [
        *(function(x) for function in (torch.exp, torch.tanh, torch.sigmoid, torch.relu, torch.neg, torch.square)),
        x.relu() + 1,  # whose square has a slope where x is 0
        functional.softplus(30 * x),
        functional.elu(x, 0.7),
        functional.silu(x),
        x.abs(),
        (x * x + 1).sqrt().log(),
        torch.add(x, row, alpha=3) - 2,
        1 - x / (y * y + 1),
        torch.where(flags, x, y[:1]),
        x.masked_fill(~flags, 2.0),
        x.clamp(-0.5, 0.3) + x.clamp(min=0.1) + x.clamp(-row.abs(), row.abs()),
        functional.huber_loss(x, y, reduction="none", delta=0.7),
        torch.minimum(x, y) + 2 * torch.maximum(x, y),
        *(x.sum(dims, keepdim=keep) for dims in (0, 1, -1, (0, 2)) for keep in (False, True)),
        x.mean(1),
        x.mean(),
        *(x.log_softmax(dim) for dim in (0, 1, -1)),
        x.gather(1, index),
        x[1:4, ::2],
        torch.cat([x, y[:, :2], x[:, 3:4]], 1),
        torch.stack([x, y], -1),
        matrix.contiguous() @ y[0],
        matrix.contiguous().T @ y[:, 0],
        torch.addmm(y[0, 0], matrix.contiguous(), y[1]),
        y[:, :1, 0].contiguous() @ x[0, :1],
        torch.dot(x[0, 0], y[0, 0]),
    ]
    grads = [torch.autograd.grad((each * each).sum(), x, retain_graph=True)[0] for each in smooth]
    x = x.detach()
    others = [
        *(compare(x, 0.1) for compare in (torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne)),
        index > 2.5,
        index / 2,
        index * 3 + 1,
        (x * 5).clamp(-9, 9).masked_fill(x != x, 0).long(),
        flags * 0.5,
        x.bool(),
        x.double() * 0.1,
        *(x.argmax(dim) for dim in (0, 1, 2)),
        x.clone().lerp_(y, 0.1).addcmul_(x, y, value=2).addcdiv_(x, y * y + 1, value=-3),
        torch.tensor([1.0, 2.0]).add_(x[0, 0, 0]),
        torch.zeros(4).add_(x[0, 0]),
        x.clone().fill_(3),
        torch.div(index, 2, rounding_mode="trunc"),  # which has no lowering
        x.cumsum(1),
    ]
    return {str(number): each.detach() for number, each in enumerate([*smooth, *grads, *others])}


def inputs(seed, with_nan=False):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(2, 5, 9, 4, generator=generator)
    x[0, 0, 0], x[1, 2, :2], y[1, 2, 0] = 0.1, 0, 0
    if with_nan:
        x[2, 3, 1] = torch.nan
    return Batch(x=x, y=y, flags=y.roll(1) > 0, index=torch.randint(9, (5, 3, 4), generator=generator))


def test_each_operation_equals_torchs():
    tapes = Taped(compiles=True)
    for seed in range(4):
        found, expected = tapes.on_tensors(operations, inputs(seed)), operations(inputs(seed))
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert (tapes.compiled, tapes.replays, tapes.reports) == (True, 4, [])

    found, expected = tapes.on_tensors(operations, inputs(0, True)), operations(inputs(0, True))
    lost = [name for name in expected if expected[name].isnan().any() and not found[name].isnan().any()]
    assert not lost, "a NaN must not vanish"

    (recording := Recording()).run(operations, inputs(0))
    calls = recording.calls()
    (recording := Recording()).run(env_operations, env_inputs(0))
    lowered = {call.name.removesuffix("_") for call in calls + recording.calls() if lowering.lower(call, Known())}
    assert not lowering.OPERATIONS - lowered


TILED = [(1, 5, 1), (8, 300, 3), (13, 33, 81), (20, 16, 64), (9, 1, 17), (200, 290, 170)]
THIN = [(9, 3, 128), (2, 70, 64), (11, 64, 3), (128, 21, 4)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("target", ["-mno-avx512f", "-D__AVX512F__", "-mno-avx"], ids=["8 lanes", "16 lanes", "BLAS"])
def test_matrix_products_of_every_shape_and_layout_equal_torchs(target, monkeypatch):
    """The compiler splits vectors of 16 lanes if the processor has none."""
    if platform.machine() != "x86_64":
        pytest.skip("the flag is for x86")
    monkeypatch.setattr(compiler, "_FLAGS", [*compiler._FLAGS, *target.split()])

    def products(batch):
        results = {}
        for rows, depth, columns in [*TILED, *THIN]:
            lefts = batch.x[1 : rows + 1, :depth], batch.x[:depth, 2 : rows + 2].T
            rights = batch.y[:depth, 1 : columns + 1], batch.y[:columns, 1 : depth + 1].T
            for index, (left, right) in enumerate(itertools.product(lefts, rights)):
                results[f"{rows} {depth} {index}"] = (
                    torch.addmm(batch.y[0, :columns], left, right) if index % 3 else left @ right
                )
        zeros = batch.x.relu()
        for rows, depth, columns in [(17, 70, 128), (259, 64, 64), (300, 131, 256), (40, 9, 30)]:
            right, bias = batch.y[:columns, :depth].T, batch.y[0, :columns]
            results[f"sparse {rows}"] = torch.addmm(bias, zeros[1 : rows + 1, :depth], right)
            results[f"sparse {rows} transposed"] = zeros[:depth, :rows].T @ batch.y[:depth, :columns]
        for rows, columns in [(1, 3), (8, 64), (13, 81)]:
            results[f"kept {rows}"] = torch.addmm(weights[0, :columns], batch.x[:rows, :90], weights[:columns, :90].T)
        return results

    tapes, weights = Taped(compiles=True), torch.zeros(99, 99)
    for seed in range(2):
        x, y = torch.randint(-4, 5, (2, 301, 301), generator=torch.Generator().manual_seed(seed)).float()
        weights.copy_(y[:99, :99])
        with torch_threads(1):  # whole numbers, whose sums are exact in any order
            assert_close(tapes.on_tensors(products, Batch(x=x, y=y)), products(Batch(x=x, y=y)), rtol=0, atol=0)
    assert (tapes.compiled, tapes.reports) == (True, [])


def test_an_index_out_of_range_is_an_error():
    tapes, batch = Taped(compiles=True), inputs(0).select("x", "index")
    tapes.on_tensors(gather := lambda batch: {"y": batch.x.gather(1, batch.index)}, batch)
    with pytest.raises(RunError, match="out of range"):
        tapes.on_tensors(gather, Batch(batch, index=batch.index + 9))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_compiled_updates_agree_with_eager_ones(case, caplog):
    caplog.set_level(logging.INFO)
    compiled, eager = make(case, compile=True), make(case, tape=False)
    for step in range(6):
        results = [learn(case, policy, np.random.default_rng(step), 1 - step / 6) for policy in (compiled, eager)]
        assert_close(*results, rtol=1e-3, atol=1e-4)
    assert_close(compiled.weights(), eager.weights(), rtol=1e-3, atol=1e-4)
    assert not same_weights(compiled.weights(), make(case).weights())
    assert compiled.compute_backend.replays["updating"] == sum(step.steps for step in compiled.compute_backend.steps)
    assert "run as compiled C++" in caplog.text and "WARNING" not in caplog.text


def test_builds_are_announced_cached_and_not_repeated_for_schedules_or_short_minibatches(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO)

    def train():
        policy = make("ppo", compile=True, recompute_adv=False)  # 20 rows, in minibatches of 8, 8 and 4
        for step in range(3):
            learn("ppo", policy, np.random.default_rng(step), 1 - step / 3)
        return policy.weights()

    assert same_weights(first := train(), train())
    [build] = (tmp_path / "rlpipe").iterdir()
    assert caplog.text.count("Compiling") == 1
    damaged = build.read_bytes()[:1000]
    build.unlink()  # it is still mapped
    build.write_bytes(damaged)
    assert same_weights(first, train())
    assert build.stat().st_size > len(damaged)


def dqn_on(model, replays=0, **settings):
    torch.manual_seed(0)
    policy = DQNPolicy({"learn": {"batch_size": 20, "adam_eps": 1e-3}, **settings}, model())
    for step in range(4):
        rows = experience("dqn", np.random.default_rng(step)).flatten()
        policy.train_on(rows, np.random.default_rng(0))
        action = policy.eval_mode(rows.select("obs"))["action"]
    assert policy.compute_backend.replays == {"acting": replays, "updating": replays}
    return policy.weights(), action.tolist()


def test_a_users_model_compiles_with_its_buffers_and_its_dropout(caplog):
    def model():
        image = [nn.Linear(3, 16), nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.Flatten()]
        return nn.Sequential(*image, nn.Dropout(), nn.GELU(), nn.LayerNorm(18), nn.Linear(18, 2))

    assert_close(dqn_on(model, replays=4, compile=True), dqn_on(model, tape=False), rtol=1e-4, atol=1e-5)
    assert not caplog.messages


@pytest.mark.parametrize(
    "odd", [lambda x: x if x.sum() > 0 else -x, lambda x: x + torch.tensor(x.tolist()), lambda x: x + x[x > 0].sum()]
)
def test_a_model_that_cannot_be_traced_warns_once_and_runs_in_plain_torch(odd, caplog):
    class Model(nn.Sequential):
        def __init__(self):
            super().__init__(nn.BatchNorm1d(3), nn.Linear(3, 2))

        def forward(self, obs):
            return odd(super().forward(obs))

    assert_close(dqn_on(Model, compile=True), dqn_on(Model, tape=False), rtol=0, atol=0)
    assert len(caplog.messages) == caplog.text.count("runs in plain torch") == 1


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no working C"), ("false", "false failed")])
def test_without_a_compiler_it_warns_once_and_replays_torchs_kernels(compiler, cause, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    assert same_weights(*(dqn_on(lambda: nn.Linear(3, 2), 4, compile=each)[0] for each in (True, False)))
    assert len(caplog.messages) == caplog.text.count("is not compiled") == 1 and cause in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["cartpole_ppo", "cartpole_dqn"])
def test_compiled_presets_solve_cartpole(preset, caplog):
    caplog.set_level(logging.INFO)
    assert rlpipe.train(preset, overrides={"policy.compile": True}).summary["status"] == "solved"
    assert "run as compiled C++" in caplog.text and "WARNING" not in caplog.text


def test_intermediates_share_memory_only_once_they_are_no_longer_read():
    def chain(batch):
        first = later = batch.x + 1
        for _ in range(6):
            later = later * 2
        return {"y": first[1:] + later[:-1]}

    batch = Batch(x=torch.arange(4.0))
    assert Taped(compiles=True).on_tensors(chain, batch)["y"].tolist() == [66, 131, 196]
    outputs = (recording := Recording()).run(chain, batch)
    calls = recording.calls()
    blocks = reuse_memory([x.tensors + x.results for x in calls], temporaries(calls, list(outputs.values())))
    assert (len(blocks), len({block.data_ptr() for block in blocks.values()})) == (7, 3)
