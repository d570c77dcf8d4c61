import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.model import PPG
from rlpipe.policy import PPGOffPolicy
from tests.policy.helpers import Phasic, record_updates, rng, tensors


def views(tag=0.0):
    return Batch(
        policy=tensors(obs=[[-1.0], [-2.0]], action=[0, 1], log_prob=[math.log(0.5)] * 2, advantage=[5.0, 1.0]),
        value=tensors(obs=[[tag], [tag + 0.5]], value_target=[9.0, 9.0]),
    )


def test_each_loss_has_its_literal_value():
    policy = PPGOffPolicy({"learn": {"entropy_weight": 0.1, "value_weight": 0.25, "aux_bc_weight": 2}}, Phasic())
    batch = tensors(obs=[[1.0]], action=[0], log_prob=[math.log(0.25)], advantage=[1.0], value_target=[5.0])
    batch.old_policy = torch.tensor([[0.25, 0.75]]).log()
    assert policy.policy_loss(batch)[0].item() == pytest.approx(-1.2 - 0.1 * math.log(2))
    assert policy.critic_loss(batch)[0].item() == 0.25 * 8
    assert policy.auxiliary_loss(batch)[0].item() == pytest.approx(2 + 2 * 0.130812)


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_the_cloning_loss_between_identical_policies_is_zero_with_zero_gradient(kind):
    torch.manual_seed(0)
    policy, obs = PPGOffPolicy({}, PPG(4, 3, action_space=kind)), torch.randn(16, 4)
    batch = Batch(obs=obs, value_target=torch.zeros(16), old_policy=policy.model.actor(obs)[0].params.detach())
    loss = policy.auxiliary_loss(batch)[1]["cloning_loss"]
    gradients = torch.autograd.grad(loss, list(policy.model.actor.parameters()), materialize_grads=True)
    assert loss.item() == 0
    assert max(gradient.abs().max() for gradient in gradients) < 1e-6


def test_an_auxiliary_phase_follows_every_few_updates_and_replays_their_value_batches():
    learn = {"batch_size": 2, "aux_freq": 2, "aux_train_epoch": 3, "learning_rate": 0.1}
    policy = PPGOffPolicy({"learn": learn}, Phasic())
    calls = record_updates(policy, "critic_loss", "policy_loss", "auxiliary_loss")
    for first in (0.0, 2.0):
        calls.clear()
        assert len(policy.train_on(views(first), rng()) + policy.train_on(views(first + 1), rng())) == 2
        assert [name for name, _ in calls] == ["critic_loss", "policy_loss"] * 2 + ["auxiliary_loss", "critic_loss"] * 6
        assert [batch.obs[0, 0] for _, batch in calls[:4]] == [first, -1, first + 1, -1]
        epochs = torch.cat([batch.obs for _, batch in calls[4::2]]).view(3, 4).sort().values
        assert (epochs - first).tolist() == [[0, 0.5, 1, 1.5]] * 3


def test_the_auxiliary_phase_trains_both_values_and_clones_the_policy_as_it_was_at_its_start():
    learn = {"aux_freq": 1, "aux_train_epoch": 1, "learning_rate": 0.1}
    policy, plain = (
        PPGOffPolicy({"learn": learn}, Phasic()),
        PPGOffPolicy({"learn": {**learn, "aux_freq": 9}}, Phasic()),
    )
    (metrics,), _ = policy.train_on(views(1.0), rng()), plain.train_on(views(1.0), rng())
    assert metrics["cloning_loss"] == 0
    assert policy.model.actor.slope > plain.model.actor.slope == 3
    assert policy.model.critic.slope > plain.model.critic.slope > 1


@pytest.mark.parametrize(("adv_norm", "expected"), [(False, [5, 1]), (True, [1, -1])])
def test_advantages_are_normalised_on_request(adv_norm, expected):
    policy = PPGOffPolicy({"learn": {"adv_norm": adv_norm}}, Phasic())
    calls = record_updates(policy, "policy_loss")
    policy.train_on(views(), rng())
    assert calls[0][1].advantage.tolist() == expected


def test_state_saved_between_auxiliary_phases_continues_bit_for_bit():
    policy, resumed = (PPGOffPolicy({"learn": {"aux_freq": 2}}, Phasic()) for _ in range(2))
    policy.train_on(views(1.0), rng())
    resumed.load_state_dict(copy.deepcopy(policy.state_dict()))
    for each in (policy, resumed):
        each.train_on(views(2.0), rng())
    assert_close(resumed.weights(), policy.weights(), rtol=0, atol=0)


def test_a_model_without_two_separate_networks_is_refused():
    layer = nn.Linear(1, 1)
    with pytest.raises(UsageError, match="submodules actor and critic"):
        PPGOffPolicy({}, layer)
    with pytest.raises(UsageError, match="share parameters"):
        PPGOffPolicy({}, nn.ModuleDict({"actor": nn.Sequential(layer), "critic": nn.Sequential(layer)}))


def test_the_policy_to_clone_is_read_in_eval_mode_and_every_step_is_in_training_mode():
    policy, modes = PPGOffPolicy({"learn": {"aux_freq": 1, "aux_train_epoch": 2}}, Phasic()), []
    policy.model.actor.register_forward_hook(lambda actor, *_: modes.append(actor.training))
    policy.train_on(views(), rng())
    assert modes == [True, False, True, True]
