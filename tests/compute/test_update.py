import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.policy import UpdateStep
from rlpipe.policy.settings import LearnSettings


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1))
    model[0].bias.requires_grad_(False)
    return model.to(memory_format=torch.channels_last)


def error(model, x):
    return (model(x) - 3).square().mean()


def step(update, model, x):
    return update(lambda batch: (error(model, batch.x), {}), Batch(x=x))


@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize(("clip", "limit"), [(None, 0.5), ("clip_norm", 0.5), ("clip_norm", 1e3), ("clip_value", 0.5)])
def test_an_update_is_torchs_clipping_and_adam(model, clip, limit, decay):
    twin = copy.deepcopy(model)
    adam = torch.optim.Adam(twin.parameters(), eps=1e-2, weight_decay=decay)
    options = {"adam_eps": 1e-2, "weight_decay": decay, "grad_clip_type": clip, "grad_clip_value": limit}
    update = UpdateStep(model, LearnSettings(learning_rate=0.02, **options))
    for index, x in enumerate(torch.randn(12, 8, 2, 3, 3)):
        update.lr_scale = 1 - index / 12
        adam.param_groups[0]["lr"] = 0.02 * update.lr_scale
        adam.zero_grad()
        error(twin, x).backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), limit if clip == "clip_norm" else torch.inf)
        if clip == "clip_value":
            nn.utils.clip_grad_value_(twin.parameters(), limit)
        adam.step()
        assert_close(step(update, model, x)["grad_norm"], norm, rtol=1e-4, atol=0)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "disturb",
    [nn.Module.zero_grad, lambda model: UpdateStep(model, LearnSettings()), lambda model: model.double().float()],
    ids=["zero_grad", "second update step", "conversion"],
)
def test_learning_goes_on_after_others_replace_the_models_tensors(model, disturb):
    twin = copy.deepcopy(model)
    update, undisturbed = UpdateStep(model, LearnSettings()), UpdateStep(twin, LearnSettings())
    for x in torch.randn(3, 8, 2, 3, 3):
        step(update, model, x)
        step(undisturbed, twin, x)
        disturb(model)
    assert_close(model.state_dict(), twin.state_dict())


def test_saved_state_continues_bit_for_bit(model):
    twin, (x, y) = copy.deepcopy(model), torch.randn(2, 8, 2, 3, 3)
    update, resumed = UpdateStep(model, LearnSettings()), UpdateStep(twin, LearnSettings())
    step(update, model, x)
    assert list(update.state_dict()["mean"]) == ["0.weight", "3.weight", "3.bias"]
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(update.state_dict())
    step(update, model, y)
    step(resumed, twin, y)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_nan_is_noticed(model):
    update = UpdateStep(model, LearnSettings())
    assert update.is_finite()
    step(update, model, torch.full((1, 2, 3, 3), torch.nan))
    assert not update.is_finite()


@pytest.mark.parametrize("module", [nn.ReLU(), nn.Linear(1, 1).double()])
def test_a_module_without_float32_parameters_is_refused(module):
    with pytest.raises(UsageError, match="float32"):
        UpdateStep(module, LearnSettings())
