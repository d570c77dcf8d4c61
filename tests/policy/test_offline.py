"""The losses of BC, CQL, IQL and TD3+BC, on models whose outputs are known."""

import math

import pytest
import torch
from torch import nn

from rlpipe.data import Batch
from rlpipe.model import QAC, QVAC
from rlpipe.policy import BCPolicy, CQLPolicy, DiscreteCQLPolicy, IQLPolicy, TD3BCPolicy
from rlpipe.run.upgrade import upgrade_config
from tests.policy.helpers import Critic as Value
from tests.policy.helpers import FixedQ, ValueIsObs, tensors
from tests.policy.test_twin_critic import Actor, Critic, known, rows

LOG_DENSITY_AT_THE_MEAN = -0.5 * math.log(2 * math.pi)


def test_bc_maximises_the_likelihood_of_the_recorded_action():
    batch = tensors(obs=[[0.0], [0.0]], action=[0, 1], reward=[0.0, 0.0])
    assert BCPolicy({}, ValueIsObs((0.2, 0.8))).loss(batch)[0].item() == pytest.approx(-math.log(0.2 * 0.8) / 2)


@pytest.mark.parametrize(("q", "mask"), [((0, 0), None), ((0, 0, 100), [[True, True, False]])], ids=["plain", "masked"])
def test_discrete_cqls_penalty_leaves_out_masked_actions(q, mask):
    batch = tensors(obs=[[0.0]], next_obs=[[0.0]], action=[0], reward=[3.0], terminated=[True])
    batch = Batch(batch, action_mask=torch.tensor(mask)) if mask else batch
    loss, metrics = DiscreteCQLPolicy({"learn": {"min_q_weight": 4}}, FixedQ(*q)).loss(batch)
    assert metrics["penalty"].item() == pytest.approx(math.log(2))
    assert loss.item() == pytest.approx(2.5 + 4 * math.log(2))


def test_cqls_penalty_is_an_importance_sampled_log_integral_less_the_recorded_value():
    batch = Batch(rows(), policy_noise=torch.zeros(2, 1, 1), uniform_actions=torch.full((2, 1, 1), -0.5))
    loss, metrics = known(CQLPolicy, min_q_weight=3, penalty_temperature=1, bounded_penalty=False).critic_loss(batch)
    penalty = math.log((math.exp(0 - LOG_DENSITY_AT_THE_MEAN) + math.exp(-0.5) / 0.5) / 2) - 1  # the offsets cancel
    assert metrics["penalty"].item() == pytest.approx(penalty)
    assert loss.item() == pytest.approx(((7 - 4) ** 2 + (5 - 4) ** 2 + (7 - 1) ** 2 + (5 - 1) ** 2) / 4 + 3 * penalty)


@pytest.mark.parametrize("recorded", [1.0, 1000.0])
def test_cqls_penalty_counts_the_recorded_action_so_that_a_spike_there_gains_little(recorded):
    proposals = {"policy_noise": torch.zeros(2, 1, 1), "uniform_actions": torch.full((2, 1, 1), -0.5)}
    batch = Batch(rows(), **proposals, action=torch.full((2, 1), recorded))
    penalty = known(CQLPolicy, penalty_temperature=0.5).critic_loss(batch)[1]["penalty"]
    policys, uniform = (0 - recorded) / 0.5 - LOG_DENSITY_AT_THE_MEAN, (-0.5 - recorded) / 0.5 - math.log(0.5)
    assert penalty.item() == pytest.approx(0.5 * math.log((math.exp(policys) + math.exp(uniform) + 1) / 3), abs=1e-3)


def test_cqls_actor_weighs_sacs_loss_by_the_q_scale_and_also_clones():
    loss = known(CQLPolicy, alpha=2, bc_weight=3).actor_loss(Batch(rows(), q_scale=torch.tensor(0.25)))[0]
    assert loss.item() == pytest.approx(0.25 * (2 * LOG_DENSITY_AT_THE_MEAN - 4) + 3 * 1)


@pytest.mark.parametrize(("noise", "variance"), [(0, 0), (0.5, 0.25)])
def test_the_action_variance_is_that_within_a_state_as_a_share_of_uniform_actions(noise, variance):
    torch.manual_seed(0)
    obs = 1000 + 100 * torch.randint(2, (256, 1)).float()
    action = (obs - 1050) / 100 + noise * torch.linspace(-1, 1, 256)[:, None]
    model = {"obs_shape": 1, "action_shape": 1, "encoder_hidden_size_list": [8], "normalize_obs": True}
    policy = TD3BCPolicy({"model": model, "learn": {"learning_rate": 0.02}})
    policy.observe(Batch(obs=obs[:, None].numpy()))
    measured = [policy.behavior.fit(Batch(obs=obs, action=action)) for _ in range(100)]
    assert measured[-1]["action_variance"].item() == pytest.approx(variance, abs=0.01)
    assert measured[-1]["q_scale"].item() == pytest.approx(variance**2, abs=0.005)


def iql(**learn):
    networks = nn.ModuleDict({"actor": Actor(), "critic": Critic(), "value": Value()})
    return IQLPolicy({"discount_factor": 0.5, "learn": learn}, networks)


def test_iqls_value_is_an_expectile_of_the_lower_target_critic():
    policy = iql(expectile=0.7)
    policy.model.critic.offsets.data += 100
    loss, metrics = policy.value_loss(tensors(obs=[[9.0], [9.0]], action=[[-3.0], [-6.0]]))
    assert metrics["advantage"].tolist() == [1, -2]
    assert loss.item() == pytest.approx((0.7 * 1 + 0.3 * 4) / 2)


def test_iqls_critics_bootstrap_from_the_value_network():
    assert iql().critic_loss(rows())[0].item() == ((7 - 2) ** 2 + (5 - 2) ** 2 + (7 - 1) ** 2 + (5 - 1) ** 2) / 4


@pytest.mark.parametrize(("advantage", "weight"), [(0.5, math.e), (1000.0, 100)])
def test_iqls_actor_clones_with_a_bounded_weight(advantage, weight):
    loss = iql(beta=2).actor_loss(tensors(obs=[[0.0]], action=[[1.0]], advantage=[advantage]))[0]
    assert loss.item() == pytest.approx(weight * (0.5 - LOG_DENSITY_AT_THE_MEAN))


def test_iqls_beta_is_multiplied_by_the_q_scale():
    loss = iql(beta=8).actor_loss(tensors(obs=[[0.0]], action=[[1.0]], advantage=[0.5], q_scale=0.25))[0]
    assert loss.item() == pytest.approx(math.e * (0.5 - LOG_DENSITY_AT_THE_MEAN))


def test_iqls_actor_learns_one_standard_deviation_for_all_states_and_sacs_actor_can_load_it():
    torch.manual_seed(0)
    iql, sac = (kind(3, 2, encoder_hidden_size_list=[8]).actor for kind in (QVAC, QAC))
    obs, optimizer = torch.randn(5, 3), torch.optim.SGD(iql.parameters(), 0.1)
    (-iql(obs).log_prob(torch.randn(5, 2)).mean()).backward()
    optimizer.step()
    sac.load_state_dict(iql.state_dict())
    assert len(iql(obs).log_std.unique(dim=0)) == 1 and iql(obs).log_std.all()
    assert torch.equal(sac(obs).log_std, iql(obs).log_std)
    assert torch.equal(sac(obs).mean, iql(obs).mean)


def test_td3bcs_actor_weighs_a_normalised_q_against_the_distance_to_the_recorded_action():
    policy = known(TD3BCPolicy, alpha=3)
    loss = policy.actor_loss(rows())[0]
    assert loss.item() == pytest.approx(1 - 3)
    assert torch.autograd.grad(loss, policy.model.actor.mean)[0].item() == pytest.approx(-2 - 3 / 6)
    assert policy.actor_loss(Batch(rows(), q_scale=torch.tensor(0.25)))[0].item() == pytest.approx(1 - 3 / 8)


@pytest.mark.parametrize("kind", [CQLPolicy, IQLPolicy, TD3BCPolicy])
def test_a_config_of_0_2_keeps_its_losses(kind):
    new = {"scale_by_variance": False, "penalty_temperature": 1, "bounded_penalty": False, "bc_weight": 0}
    stored = kind.Settings().model_dump()
    expected = {key: value for key, value in new.items() if stored["learn"].pop(key, None) is not None}
    upgrade_config({"env": {"channel_axis": "shorter"}, "policy": stored}, 1)
    assert {key: stored["learn"][key] for key in new.keys() & stored["learn"].keys()} == expected
