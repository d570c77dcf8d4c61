import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.policy import UpdateStep
from rlpipe.policy.settings import LearnSettings
from rlpipe.utils import arrays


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


OPTIMIZERS = [
    ("adam", torch.optim.Adam, {"eps": 1e-2}),
    ("adam", torch.optim.Adam, {"betas": (0.5, 0.6), "amsgrad": True}),
    ("adamw", torch.optim.AdamW, {}),
    ("rmsprop", torch.optim.RMSprop, {"alpha": 0.9, "eps": 1e-3}),
    ("rmsprop", torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
    ("sgd", torch.optim.SGD, {}),
    ("sgd", torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ("torch.optim:RAdam", torch.optim.RAdam, {"betas": (0.8, 0.9)}),
    ("torch.optim:Adafactor", torch.optim.Adafactor, {}),
]
each_optimizer = pytest.mark.parametrize(("name", "kind", "options"), OPTIMIZERS)


def torchs_step(optimizer, model, x, clip=None, limit=None):
    optimizer.zero_grad()
    error(model, x).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), limit if clip == "clip_norm" else torch.inf)
    if clip == "clip_value":
        nn.utils.clip_grad_value_(model.parameters(), limit)
    optimizer.step()
    return norm


@each_optimizer
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize(("clip", "limit"), [(None, 0.5), ("clip_norm", 0.5), ("clip_norm", 1e3), ("clip_value", 0.5)])
def test_each_step_is_torchs_clipping_and_optimiser(model, name, kind, options, clip, limit, decay):
    twin = copy.deepcopy(model)
    theirs = kind(twin.parameters(), weight_decay=decay, **options)
    clipping = {"grad_clip_type": clip, "grad_clip_value": limit}
    settings = LearnSettings(optimizer=name, optimizer_kwargs=options, weight_decay=decay, **clipping)
    update = UpdateStep(model, settings)
    for index, x in enumerate(torch.randn(12, 8, 2, 3, 3)):
        settings.learning_rate = theirs.param_groups[0]["lr"] = 0.02 * (1 - index / 12)
        norm = torchs_step(theirs, twin, x, clip, limit)
        assert_close(step(update, model, x)["grad_norm"], norm, rtol=1e-4, atol=0)
        assert_close(model.state_dict(), twin.state_dict())


@each_optimizer
def test_groups_and_layers_that_freeze_and_thaw_step_as_in_torch_and_resume_exactly(model, name, kind, options):
    groups = [{"params": "*.bias", "weight_decay": 0}, {"params": "3", "learning_rate": 0.05}]
    shared = {"learning_rate": 0.01, "weight_decay": 0.1, "grad_clip_type": None}
    settings = LearnSettings(optimizer=name, optimizer_kwargs=options, param_groups=groups, **shared)
    twin, fresh = copy.deepcopy(model), copy.deepcopy(model)
    biases = {"params": [twin[0].bias, twin[3].bias], "weight_decay": 0}
    members = [biases, {"params": [twin[3].weight], "lr": 0.05}, {"params": [twin[0].weight]}]
    theirs, update = kind(members, lr=0.01, weight_decay=0.1, **options), UpdateStep(model, settings)
    resumed = UpdateStep(fresh, settings)
    for index, x in enumerate(torch.randn(12, 8, 2, 3, 3)):
        for each in (model, twin, fresh)[: 3 if index > 4 else 2]:
            if index in (3, 6):
                each[3].requires_grad_(index == 6)
                each[0].bias.requires_grad_(True)
        torchs_step(theirs, twin, x)
        step(update, model, x)
        assert_close(model.state_dict(), twin.state_dict())
        if index == 4:
            fresh.load_state_dict(model.state_dict())
            resumed.load_state_dict(arrays.decode(bytearray(b"".join(arrays.encode(update.state_dict())))))
        elif index > 4:
            step(resumed, fresh, x)
    assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def test_an_optimiser_that_needs_a_closure_gets_one(model):
    twin, x = copy.deepcopy(model.to(memory_format=torch.contiguous_format)), torch.randn(8, 2, 3, 3)
    theirs = torch.optim.LBFGS([each for each in twin.parameters() if each.requires_grad], lr=0.1, max_iter=3)
    options = {"optimizer_kwargs": {"max_iter": 3}, "learning_rate": 0.1, "grad_clip_type": None}
    step(UpdateStep(model, LearnSettings(optimizer=torch.optim.LBFGS, **options)), model, x)

    def closure():
        theirs.zero_grad()
        (loss := error(twin, x)).backward()
        return loss

    theirs.step(closure)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_replaced_parameter_starts_with_no_optimiser_state(model):
    update, (x, y) = UpdateStep(model, LearnSettings(learning_rate=0.5)), torch.randn(2, 8, 2, 3, 3)
    step(update, model, x)
    model[3].bias = nn.Parameter(torch.tensor([10.0]))
    step(update, model, y)
    assert model[3].bias.item() == pytest.approx(9.5)  # Adam's first step is the learning rate


def test_with_every_layer_frozen_an_update_changes_nothing(model):
    update, before = UpdateStep(model, LearnSettings()), copy.deepcopy(model.state_dict())
    step(update, model.requires_grad_(False), torch.randn(8, 2, 3, 3))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        ({"optimizer": "adagrad"}, "one of adam, adamw, rmsprop, sgd, or a class such as torch.optim:RAdam"),
        ({"optimizer": "torch.optim:Adamm"}, "defines no Adamm"),
        ({"optimizer": "torch.nn:Linear"}, "not a subclass of torch.optim.Optimizer"),
        ({"optimizer_kwargs": {"momentum": 0.9}}, "has momentum, but adam takes betas, eps, amsgrad"),
        ({"optimizer_kwargs": {"betas": [1, 1]}}, "optimizer_kwargs.betas.0 is 1"),
        ({"optimizer_kwargs": {"lr": 1}}, "set learning_rate instead"),
        ({"optimizer": "sgd", "optimizer_kwargs": {"nesterov": True}}, "needs a momentum"),
        ({"optimizer": "torch.optim:RAdam", "optimizer_kwargs": {"beta": 1}}, "unexpected keyword argument 'beta'"),
        ({"optimizer": "torch.optim:SparseAdam"}, "does not support dense gradients"),
        ({"optimizer": "torch.optim:Rprop", "weight_decay": 0.1}, "has no weight decay"),
        ({"param_groups": [{"params": "0", "lr": 1}]}, "param_groups.0.lr"),
    ],
)
def test_a_wrong_optimiser_or_option_is_refused_with_its_fix(model, learn, message):
    with pytest.raises(UsageError, match=message):
        step(UpdateStep(model, LearnSettings.parse(learn, "policy.learn")), model, torch.randn(8, 2, 3, 3))


@pytest.mark.parametrize(
    "disturb",
    [nn.Module.zero_grad, lambda model: UpdateStep(model, LearnSettings()), lambda model: model.double().float()],
    ids=["zero_grad", "second update step", "conversion"],
)
def test_learning_goes_on_after_others_replace_the_models_tensors(model, disturb):
    twin = copy.deepcopy(model)
    update, frozen = UpdateStep(model, LearnSettings()), UpdateStep(twin, LearnSettings())
    for x in torch.randn(3, 8, 2, 3, 3):
        step(update, model, x)
        step(frozen, twin, x)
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
