"""bfloat16 inside the networks, and float32 everywhere else."""

import numpy as np
import pytest
import torch
from torch import nn

import rlpipe
from rlpipe import UsageError
from rlpipe.compute import backend
from rlpipe.compute.precision import cast_hidden_layers
from rlpipe.model import VAC
from rlpipe.policy import PPOPolicy
from tests.framework.resuming import PPO, config

BF16 = {"policy.precision": "bf16", "policy.model.encoder_hidden_size_list": [64, 64]}


def output_types(model, inputs):
    types = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.register_forward_hook(lambda layer, given, result: types.append(str(result.dtype)[6:]))
    model(inputs)
    return types


def test_a_run_of_hidden_layers_stays_in_bf16_and_ends_in_float32():
    model = VAC([4, 40, 40], 40, encoder_hidden_size_list=[8, 8, 32, 32], critic_head_layer_num=0)
    assert len(cast_hidden_layers(model, True)) == 5
    assert output_types(model, torch.rand(2, 4, 40, 40)) == ["bfloat16"] * 3 + ["float32"] * 4


def test_a_users_model_is_cast_layer_by_layer_and_its_output_is_not_rounded():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(32, 64), nn.Linear(64, 64)

        def forward(self, obs):
            return self.last(self.first(obs).relu())

    torch.manual_seed(0)
    model, obs = Model(), torch.randn(8, 32)
    exact, hidden = model(obs), (obs.bfloat16() @ model.first.weight.bfloat16().T).float() + model.first.bias
    assert cast_hidden_layers(model, True) == ["first"]
    found = model(obs)
    torch.testing.assert_close(found, model.last(hidden.relu()), rtol=0, atol=5e-3)
    assert not found.equal(exact) and not found.equal(found.bfloat16().float())
    assert {grad.dtype for grad in torch.autograd.grad(found.sum(), list(model.parameters()))} == {torch.float32}
    cast_hidden_layers(model, False)
    assert model(obs).equal(exact)


def test_a_wide_output_is_not_cast_wherever_it_stands():
    heads = nn.ModuleDict({"body": nn.Linear(32, 64), "advantage": nn.Linear(64, 40), "value": nn.Linear(64, 1)})
    assert cast_hidden_layers(heads, True) == ["body"]
    reshaped = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 153), nn.Unflatten(1, (3, 51)))
    assert cast_hidden_layers(reshaped, True) == ["0"]


def test_a_layer_that_replaces_another_is_cast_too():
    model = {"obs_shape": 4, "action_shape": 2, "encoder_hidden_size_list": [32, 32]}
    policy = PPOPolicy({"precision": "bf16", "model": model})
    policy.model.encoder[2] = layer = nn.Linear(32, 32)
    policy.compute_backend.check_model(policy.model)
    assert (found := layer(torch.rand(2, 32))).equal(found.bfloat16().float())


def test_acting_and_learning_agree_so_ppos_first_ratio_is_one():
    changes = {"policy.learn.batch_size": 16, "metrics.every_steps": 16, "policy.learn.learning_rate": 0.01}
    model = {"activation": "relu", "share_encoder": True, "actor_head_layer_num": 1, "critic_head_layer_num": 1}
    changes |= {f"policy.model.{key}": value for key, value in (model | {"normalize_obs": False}).items()}
    run = rlpipe.train(config(PPO, BF16, changes), steps=160)
    assert max(row["approx_kl"] for row in run.metrics if "approx_kl" in row) < 1e-9
    policy = rlpipe.load_policy(run, checkpoint="last").policy
    assert {each.dtype for each in policy.weights().values()} == {torch.float32}
    assert policy.compute_backend.precision == "fp32"


@pytest.mark.parametrize(
    ("has_bf16", "obs_shape", "expected"),
    [(True, [4, 40, 40], "bf16"), (False, [4, 40, 40], "fp32"), (True, 4, "fp32")],
)
def test_auto_goes_by_the_hardware_and_the_model(has_bf16, obs_shape, expected, monkeypatch):
    monkeypatch.setattr(backend, "has_bf16", lambda device: has_bf16)
    policy = PPOPolicy({"precision": "auto", "model": {"obs_shape": obs_shape, "action_shape": 2}})
    assert policy.compute_backend.precision == expected


@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [
        ("device", "gpu", "cuda:1"),
        ("device", "cuda:99", "use auto"),
        ("precision", "fp16", "bf16"),
        ("compile", 3, "auto"),
    ],
)
def test_a_bad_choice_is_refused_with_the_good_ones(key, value, advice):
    with pytest.raises(UsageError, match=f"policy.{key} is .*{advice}"):
        rlpipe.train(config(PPO, {f"policy.{key}": value}))


def test_auto_finds_a_device_on_any_machine():
    policy = PPOPolicy({"device": "auto", "model": {"obs_shape": 4, "action_shape": 2}})
    assert policy.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert policy.eval_mode(rlpipe.data.Batch(obs=np.zeros((3, 4), np.float32)))["action"].shape == (3,)
