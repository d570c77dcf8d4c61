import math

import pytest
import torch
from torch import nn

from rlpipe.config import compile_config
from rlpipe.policy import DiscreteSACPolicy
from tests.policy.helpers import FixedQ, rng, tensors


class Twins(FixedQ):
    def forward(self, obs):
        return super().forward(obs), super().forward(obs).flip(1) + 1


def known(logits=(0, 0, 0), **learn):
    """The lower of the critics says 2, 4 and 3."""
    networks = nn.ModuleDict({"actor": FixedQ(*logits), "critic": Twins(2, 4, 9)})
    return DiscreteSACPolicy({"discount_factor": 0.5, "learn": {"alpha": 2, **learn}}, networks)


def step(**masks):
    return tensors(obs=[[0.0]], next_obs=[[0.0]], action=[0], reward=[1.0], terminated=[False], **masks)


def test_the_target_is_the_expected_lower_q_plus_the_entropy_of_the_legal_actions():
    assert known().target(step()).item() == pytest.approx(1 + 0.5 * (3 + 2 * math.log(3)))
    masked = step(next_action_mask=[[True, False, True]])
    assert known().target(masked).item() == pytest.approx(1 + 0.5 * (2.5 + 2 * math.log(2)))


def test_the_actors_loss_is_least_at_the_softmax_of_q_over_the_temperature():
    policy = known((1, 2, 1.5))
    (slope,) = torch.autograd.grad(loss := policy.actor_loss(step())[0], policy.model.actor.q)
    assert slope.abs().max() < 1e-6
    assert loss.item() == pytest.approx(-2 * math.log(math.exp(1) + math.exp(2) + math.exp(1.5)))


@pytest.mark.parametrize(("mask", "change"), [([True] * 3, 0.1), ([True, True, False], -0.1)])
def test_the_entropy_aims_at_half_that_of_a_uniform_legal_choice(mask, change):
    policy = known((math.log(0.85), math.log(0.15), -99), learning_rate_alpha=0.1)  # an entropy of 0.42
    policy.train_on(step(action_mask=[mask]), rng())
    assert policy.temperature.log.item() == pytest.approx(math.log(2) + change, abs=1e-4)


def test_sac_on_discrete_actions_is_this():
    assert compile_config({"env": {"env_id": "CartPole-v1"}, "policy": {"type": "sac"}}).policy.type == "discrete_sac"
