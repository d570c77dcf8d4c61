import numpy as np
import torch
from torch import nn

from rlpipe.policy import DDPGPolicy
from tests.policy.helpers import rng
from tests.policy.test_twin_critic import Actor, Critic, rows


class Single(Critic):
    def forward(self, obs, action):
        return super().forward(obs, action)[0][:, None, None]


def known(**learn):
    return DDPGPolicy({"discount_factor": 0.5, "learn": learn}, nn.ModuleDict({"actor": Actor(), "critic": Single()}))


def test_the_target_is_the_target_critics_value_of_the_target_actors_action():
    policy = known()
    policy.model.actor.mean.data.fill_(20)
    policy.model.critic.offsets.data += 1
    assert policy.target(rows()).tolist() == [1 + 0.5 * (2 + 0 + 6), 1]
    assert policy.critic_loss(rows())[0].item() == ((8 - 5) ** 2 + (8 - 1) ** 2) / 2


def test_the_actor_and_its_target_move_at_every_update():
    policy = known(target_theta=0.5, learning_rate_policy=0.25)
    policy.train_on(rows(), rng())
    means = [policy.model.actor.mean.item(), policy.target_actor(torch.zeros(1)).mean.item()]
    np.testing.assert_allclose(means, [0.25, 0.125], atol=1e-5)
