"""The operations that envs use, and fused loops, against torch."""

import shutil

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from rlpipe import RunError
from rlpipe.compute.capture.lowering import lower
from rlpipe.compute.capture.lowering.fusion import fuse
from rlpipe.compute.capture.lowering.products import Known
from rlpipe.compute.capture.recording import Recording
from rlpipe.compute.capture.reuse import temporaries
from rlpipe.data import Batch
from rlpipe.data.batch import to_arrays
from tests.compute.helpers import Taped

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")

NAMES = "sin cos atan erf floor ceil round trunc sign reciprocal expm1 isnan isfinite"
UNARY = [getattr(torch, name) for name in NAMES.split()]


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = 3 * torch.randn(2, 5, 9, 4, generator=generator)
    whole, rows = (
        torch.randint(-9, 9, (5, 9, 4), generator=generator),
        torch.randint(-4, 4, (3, 2), generator=generator),
    )
    return Batch(x=x, y=y, whole=whole, flags=y > 0, rows=rows)


def assigned(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def env_operations(batch):
    x, y, whole, flags, rows = batch.x, batch.y, batch.whole, batch.flags, batch.rows
    divisor, place, others = whole.where(whole != 0, -1).flip(1), rows[0].abs() % 4, x > 0
    results = [
        *(function(x) for function in UNARY),
        *(function(x.tanh() * 0.9) for function in (torch.tan, torch.asin, torch.acos, torch.log1p)),
        *(function(x) for function in (functional.silu, functional.gelu)),
        *(x.abs().rsqrt(), x**3, x.abs() ** y.sin(), 2**x, whole**2, torch.atan2(x, y)),
        *(x % 2.5, x % y, x.fmod(y), x // -0.7, whole % 4, whole % divisor, whole // divisor, whole.fmod(divisor)),
        *(
            whole.div(-4, rounding_mode="floor"),
            whole.int() // 3,
            whole.round(),
            whole.clamp(min=0),
            whole.clamp_max(2),
        ),
        *(flags & others, flags | others, flags ^ others, ~flags, whole & 6, ~whole, flags.logical_xor(whole)),
        *(flags.where(others, ~flags), flags + others, flags * others, torch.max(x, y), x.clamp_min(0.5)),
        *(flags.any(), flags.all(2), whole.any(0, keepdim=True), flags.sum(1), whole.sum(), x.double().sum(0)),
        *(x.amax((0, 2)), x.min(), whole.amin(1), *x.max(1), *whole.min(2, keepdim=True), x.argmin(1), whole.argmax(0)),
        *(x.norm(dim=2), x.cumsum(1), flags.cumsum(2), x.softmax(1)),
        *(x[rows], x[:, rows], x[rows, :, rows.flip(1)], x[:, rows[0], rows[:, :1]], flags[rows[0, :1], 2]),
        *(x.index_select(1, place), x.roll(2, 1), whole[0, 0].roll(-1), x.flip(-1), x[0].repeat(2, 1, 3)),
        *(
            x.gather(1, whole[:2, :3].abs() % 9),
            x.scatter(1, whole[:, :1].abs() % 9, y),
            flags.scatter(2, whole[..., :1] % 4, 1),
        ),
        *(whole.scatter_add(0, whole % 5, whole), whole.index_put((rows, rows), whole[0, 0], accumulate=True)),
        *(
            assigned(x, (rows[0, :1], 3), y[0, 0]),
            assigned(whole, (slice(None), place), 7),
            assigned(x, flags[..., 0], 2),
        ),
        *(x.new_ones(3).add_(x[0, 0, 0]), torch.full((2,), 4).mul_(place), functional.one_hot(place, 4)),
        *(make(x).add_(y) for make in (torch.zeros_like, torch.ones_like, lambda x: torch.full_like(x, 2))),
        *(each.add_(x[0, 0]) for each in (torch.ones(4), x.new_zeros(4), x.new_full((4,), 3), y[0, 0].clone().zero_())),
        *(flags.logical_or(x), flags.logical_and(whole), flags.logical_not(), x.clone().copy_(whole)),
    ]
    return dict(enumerate(results))


def test_the_operations_of_envs_are_all_compiled_and_equal_torchs():
    tapes = Taped(compiles=True)
    for seed in range(4):
        assert_close(tapes.on_tensors(env_operations, inputs(seed)), env_operations(inputs(seed)), rtol=1e-5, atol=1e-5)
    assert (tapes.compiled, tapes.reports) == (True, [])
    assert not tapes.in_torch


def test_signs_and_overflows_in_a_fused_loop_are_exactly_torchs():
    def exact(batch):
        x, y, whole = batch.x, batch.y, batch.whole
        results = [
            *((x * x - y * y).sqrt(), (x**2 - y**2).sign(), 1 / (x * 0).abs()),
            *(whole * 6364136223846793005 > 0, whole.int() * 1103515245 // 1103515245, whole.int() + 2147483640 > 0),
            x.double().scatter(2, whole[..., :1] % 4, 0.1),
        ]
        return dict(enumerate(results))

    tapes, batch = Taped(compiles=True), inputs(0)
    batch.y = -batch.x
    assert_close(tapes.on_tensors(exact, batch), exact(batch), rtol=0, atol=0)
    assert tapes.compiled and not tapes.in_torch


def test_uncompiled_acting_gives_the_same_in_numpy():
    tapes = Taped()
    for seed in range(2):
        found = tapes.on_arrays(with_mixed_types, to_arrays(inputs(seed)))
        expected = {name: each.numpy() for name, each in with_mixed_types(inputs(seed)).items()}
        assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert (tapes.replays, tapes.reports) == (2, [])


def with_mixed_types(batch):
    x, whole, flags = batch.x, batch.whole, batch.flags
    results = [
        *(
            whole * 0.5,
            whole / 4,
            whole + flags,
            flags * x,
            flags * 3,
            x.double() - whole,
            whole.maximum(x),
            whole.abs(),
        ),
        *(
            whole.sin(),
            flags.cos(),
            flags.exp(),
            whole >= 2.5,
            x != 0,
            flags == whole,
            x.long(),
            x.bool(),
            flags.float(),
        ),
        *(
            flags**2,
            x**2,
            x.where(flags, whole),
            whole.where(flags, flags),
            torch.stack([x, whole], -1),
            x[0, 0, 0] * whole,
        ),
    ]
    return env_operations(batch) | {f"mixed {number}": each for number, each in enumerate(results)}


def test_a_whole_number_divided_by_zero_is_an_error_and_no_crash():
    def divide(batch):
        return {"y": 13 % batch.x}

    tapes, batch = Taped(compiles=True), Batch(x=torch.tensor([6, 7]))
    assert tapes.on_tensors(divide, batch)["y"].tolist() == [1, 6]
    with pytest.raises(RunError, match="divided by 0"):
        tapes.on_tensors(divide, Batch(x=torch.tensor([6, 0])))


def test_tanh_is_accurate_bounded_and_keeps_nan():
    sizes = torch.cat(
        [torch.logspace(-30, 2, 50_000), torch.linspace(0, 10, 50_000), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    found = Taped(compiles=True).on_tensors(lambda batch: {"y": batch.x.tanh()}, Batch(x=x))["y"]
    assert_close(found.double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)
    assert found.nan_to_num().abs().max() == 1


def test_consecutive_operations_on_each_element_are_one_loop_without_their_intermediates():
    recording = Recording()
    outputs = recording.run(lambda batch: {"z": ((batch.x * 2 + batch.y).sin() > 0) * batch.x}, inputs(0))
    calls = recording.calls()
    [[loop]] = fuse(
        [[each for call in calls for each in lower(call, Known())]], temporaries(calls, list(outputs.values()))
    )
    assert len(calls) == 5 and len({each.data_ptr() for each in loop.tensors}) == 3


def test_loops_that_read_each_others_other_elements_stay_right():
    def overlapping(batch):
        square, line = batch.x[:4, :4, 0] + 1, batch.x.flatten() * 2
        shifted = line.clone()
        shifted[1:] += line[:-1]
        square *= 3
        return {"a": (square + square.T) * square[:1], "b": shifted[:-1] * shifted[1:], "c": square[0] - square[:, 0]}

    tapes = Taped(compiles=True)
    for seed in range(2):
        assert_close(tapes.on_tensors(overlapping, inputs(seed)), overlapping(inputs(seed)), rtol=1e-5, atol=1e-4)
