"""What MAPPO shares with PPO: the KL guard, early stopping and the value scale."""

import math

import pytest
import torch

import rlpipe
from rlpipe import UsageError
from rlpipe.config import compile_config
from rlpipe.data import Batch
from rlpipe.model import ObservationNormalizer, observe_agents
from rlpipe.policy import MAPPOPolicy
from tests.kit import settings


def team_settings(changes):
    return settings(
        "ppo", {"env.env_id": "tests.teams:Secret", "policy.type": "mappo", "policy.reward_norm": False, **changes}
    )


def test_a_kl_divergence_above_the_guard_is_penalised():
    policy = MAPPOPolicy(compile_config(team_settings({})).policy)
    network, zeros = policy.model.networks[0], torch.zeros(2)
    rows = Batch(obs=Batch(own=torch.zeros(2, 1), index=torch.eye(2), state=torch.zeros(2, 1)), action=zeros.long())
    log_prob = policy.distribution(network, rows).log_prob(rows.action).detach()
    batch = Batch(rows, log_prob=log_prob - 1, advantage=zeros, value_target=zeros, clip=0.2)
    penalty = policy.guarded_loss(network, batch)[0] - policy.loss(network, batch)[0]
    assert penalty.item() == pytest.approx(10 * (math.e - 2 - 0.1))  # the KL estimate is ratio - 1 - log(ratio)


def test_target_kl_skips_the_later_epochs():
    changes = {"policy.learn.epoch_per_collect": 3, "policy.learn.learning_rate": 0.1}
    runs = [rlpipe.train(team_settings({**changes, "policy.learn.target_kl": kl}), steps=8) for kl in (None, 1e-9)]
    assert [run.summary["train_iter"] for run in runs] == [6, 2]  # 16 rows make two minibatches


def test_with_value_norm_the_critic_learns_large_returns_and_the_weights_keep_its_scale():
    def hundredfold(ctx):
        ctx.trajectories.reward *= 100

    changes = {"policy.collect.n_sample": 64, "policy.learn.learning_rate": 0.01, "policy.learn.batch_size": 32}
    changes |= {"policy.learn.lr_schedule": "linear", "policy.learn.value_norm": True}
    run = rlpipe.train(team_settings(changes), steps=1600, middleware=[hundredfold])
    policy = rlpipe.load_policy(run, checkpoint="last").policy
    obs = Batch(agent=torch.eye(2), group0=torch.zeros(2, 1), state=torch.tensor([[-1.0], [1.0]]))
    assert policy.state_value(Batch(obs=obs)).tolist() == pytest.approx([-100, 100], abs=15)
    with pytest.raises(UsageError, match=r"trained with policy\.learn\.value_norm"):
        rlpipe.train(team_settings({}), steps=8, init_from=run)


def test_a_normaliser_in_an_agents_network_follows_its_own_observation_or_what_it_selects():
    own, state = ObservationNormalizer(1), ObservationNormalizer(1, lambda obs: obs.state)
    observe_agents(torch.nn.ModuleList([own, state]), Batch(own=torch.ones(2, 1), state=torch.full((2, 1), 3.0)))
    assert (own.mean.item(), state.mean.item()) == (1, 3)
