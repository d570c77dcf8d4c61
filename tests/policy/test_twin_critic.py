"""SAC and TD3."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from rlpipe import UsageError
from rlpipe.data import Batch, ReplayBuffer
from rlpipe.envs import EnvAdapter
from rlpipe.framework.middleware import OffPolicyLearner, data_pusher
from rlpipe.model import QAC, Gaussian
from rlpipe.policy import SACPolicy, TD3Policy
from rlpipe.policy.checks import check_env
from tests.policy.helpers import config, rng, run, tensors
from tests.policy.test_learning import STATES, TwoDials, TwoDoors


class Actor(nn.Module):
    """A mean of 0 and a deviation of 1."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        return Gaussian(self.mean.expand(len(obs), 1), torch.zeros(1))


class Critic(nn.Module):
    """obs + action + 6, and obs + action + 4."""

    def __init__(self):
        super().__init__()
        self.offsets = nn.Parameter(torch.tensor([6.0, 4.0]))

    def forward(self, obs, action):
        return (obs + action + self.offsets).unbind(1)


def known(kind, **learn):
    learn = {"alpha": 1, **learn} if kind is SACPolicy else learn
    return kind({"discount_factor": 0.5, "learn": learn}, nn.ModuleDict({"actor": Actor(), "critic": Critic()}))


def rows(noise=0.0):
    obs = {"obs": [[0.0], [0.0]], "next_obs": [[2.0], [2.0]], "action": [[1.0], [1.0]], "noise": [[noise]] * 2}
    return tensors(**obs, reward=[1.0, 1.0], terminated=[False, True])


def test_sacs_target_is_the_lower_target_critic_plus_the_entropy_bonus():
    policy = known(SACPolicy, alpha=2)
    policy.model.critic.offsets.data += 1  # so the critics say 8 and 6, and the lower target critic 2 + 0 + 4
    target = 1 + 0.5 * (6 + 2 * 0.5 * math.log(2 * math.pi))
    expected = ((8 - target) ** 2 + (6 - target) ** 2 + 7**2 + 5**2) / 4
    assert policy.critic_loss(rows())[0].item() == pytest.approx(expected)


def test_sacs_actor_climbs_the_lower_critic_and_its_own_entropy():
    policy = known(SACPolicy, alpha=2)
    assert policy.actor_loss(rows())[0].item() == pytest.approx(-math.log(2 * math.pi) - 4)
    slope = torch.autograd.grad(policy.actor_loss(rows(0.5))[0], policy.model.actor.mean)[0].item()
    assert slope == pytest.approx(2 * 2 * math.tanh(0.5) - (1 - math.tanh(0.5) ** 2))


@pytest.mark.parametrize(
    ("learn", "change"),
    [({"target_entropy": 5}, 0.1), ({}, -0.1), ({"auto_alpha": False}, 0)],
    ids=["up", "down", "fixed"],
)
def test_the_temperature_rises_only_while_the_entropy_is_below_its_target(learn, change):
    policy = known(SACPolicy, learning_rate_alpha=0.1, **learn)
    policy.train_on(rows(), rng())
    assert policy.alpha.log().item() == pytest.approx(change, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd", "torch.optim:RAdam"])
def test_weight_decay_reaches_the_networks_and_not_the_temperature(optimizer):
    plain, decayed = (known(SACPolicy, alpha=9, target_entropy=5, optimizer=optimizer, weight_decay=x) for x in (0, 50))
    for policy in (plain, decayed):
        policy.train_on(Batch(rows(), reward=torch.full((2,), 20.0)), rng())  # which pulls against the decay
    assert decayed.alpha == plain.alpha > 9
    assert not torch.equal(decayed.model.critic.offsets, plain.model.critic.offsets)


@pytest.mark.parametrize(("mean", "noise", "action"), [(0, 1.0, 0.2), (0, -9.0, -0.5), (20, 1.0, 1)])
def test_td3s_target_smooths_the_target_actors_action_within_limits(mean, noise, action):
    policy = known(TD3Policy)
    policy.model.actor.mean.data.fill_(mean)
    policy.target_actor.follow()
    policy.model.actor.mean.data.fill_(-3)
    assert policy.target(rows(noise)).tolist() == pytest.approx([1 + 0.5 * (6 + action), 1])


def test_the_errors_of_the_two_critics_do_not_cancel_in_a_priority():
    batch = Batch(rows(), reward=torch.full((2,), 6.0), weight=torch.ones(2))  # between their 7 and 5
    assert known(TD3Policy).critic_loss(batch)[1]["td_error"][1] == 1


def test_td3_delays_its_actor_and_its_targets():
    policy = known(TD3Policy, target_theta=0.5, learning_rate_policy=0.25, actor_update_freq=3)
    means = []
    for _ in range(4):
        policy.train_on(rows(), rng())
        means.append([policy.model.actor.mean.item(), policy.target_actor(torch.zeros(1)).mean.item()])
    np.testing.assert_allclose(means, [[0, 0], [0, 0], [0.25, 0.125], [0.25, 0.125]], atol=1e-5)


def test_td3_explores_with_clipped_noise():
    policy = TD3Policy({"collect": {"noise_sigma": 0.5}}, known(TD3Policy).model)
    action = policy.collect_mode(Batch(obs=np.zeros((5000, 1))), torch.Generator().manual_seed(0))["action"]
    assert (action.min(), action.max(), action.std()) == pytest.approx((-1, 1, 0.48), abs=0.015)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", [SACPolicy, TD3Policy])
def test_it_learns_the_values_and_the_best_actions(kind):
    learn = {"batch_size": 64, "learning_rate": 0.01, "update_per_collect": 20, "target_theta": 0.05}
    learn |= {"alpha": 0.01, "auto_alpha": False} if kind is SACPolicy else {"noise_sigma": 0.02}
    cfg = config(kind.names[0], discount_factor=0.5, random_collect_size=256, learn=learn, collect={"n_sample": 32})
    cfg.policy.learn.lr_schedule, cfg.max_env_step = "linear", 50 * 32
    torch.manual_seed(0)
    policy, buffer = kind(cfg.policy, QAC(2, 1, encoder_hidden_size_list=[32, 32])), ReplayBuffer(2000)
    run(cfg, policy, [TwoDials] * 8, data_pusher(cfg, buffer), OffPolicyLearner(cfg, policy, buffer), iterations=50)
    action = policy.eval_mode(STATES)["action"]
    assert 2 + 2 * action.ravel() == pytest.approx([1, 3], abs=0.2)
    assert policy.model.critic(torch.eye(2), torch.tensor(action))[0].tolist() == pytest.approx([1.5, 1], abs=0.1)


@pytest.mark.parametrize(
    ("env", "actor", "message"),
    [
        (TwoDoors, Actor(), "needs continuous actions"),
        (TwoDials, nn.Linear(2, 1), "should return an rlpipe.model.Gaussian"),
    ],
)
def test_what_does_not_suit_is_refused(env, actor, message):
    with pytest.raises(UsageError, match=message):
        check_env(SACPolicy({}, nn.ModuleDict({"actor": actor, "critic": Critic()})), EnvAdapter(env()).description)


def test_td3_explores_around_the_greedy_action_of_a_subclass():
    class Limited(TD3Policy):
        def greedy(self, inputs):
            return {"action": torch.full_like(super().greedy(inputs)["action"], 0.5)}

    policy = Limited({"model": {"obs_shape": 1, "action_shape": 1}, "collect": {"noise_sigma": 0}})
    assert policy.collect_mode(Batch(obs=torch.zeros(2, 1)))["action"].tolist() == [[0.5], [0.5]]
