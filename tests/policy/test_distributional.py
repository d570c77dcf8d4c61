"""C51, IQN and TQC: their targets and losses, on models whose outputs are known."""

import math

import pytest
import torch
from torch import nn

from rlpipe import UsageError
from rlpipe.data import Batch
from rlpipe.functional import truncated_quantiles
from rlpipe.model import IQN
from rlpipe.policy import C51Policy, IQNPolicy, TQCPolicy
from tests.policy.helpers import tensors
from tests.policy.test_twin_critic import Actor, rows


class Fixed(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = nn.Parameter(torch.tensor(output))

    def forward(self, obs, *action):
        return self.output.expand(len(obs), -1, -1)


def c51(*logits):
    return C51Policy({"discount_factor": 0.5, "model": {"v_min": -1, "v_max": 1, "n_atom": 3}}, Fixed(logits))


def step(reward, terminated=False, **more):
    return tensors(obs=[[0.0]], next_obs=[[0.0]], action=[0], reward=[reward], terminated=[terminated], **more)


ON_LOWEST, ON_HIGHEST = [0.0, -99, -99], [-99, -99, 0.0]


@pytest.mark.parametrize(
    ("batch", "projected"),
    [
        (step(0.25), [0, 0.25, 0.75]),
        (step(0.5), [0, 0, 1]),
        (step(0.0, terminated=True), [0, 1, 0]),
        (step(-7.0), [1, 0, 0]),
        (step(0.0, next_action_mask=[[True, False]]), [0.5, 0.5, 0]),
    ],
    ids=["between", "on an atom", "terminated", "beyond", "masked"],
)
def test_c51_projects_the_best_legal_actions_distribution(batch, projected):
    assert c51(ON_LOWEST, ON_HIGHEST).target(batch)[0][0].tolist() == pytest.approx(projected)


def test_c51s_loss_is_the_cross_entropy_to_its_target():
    policy = c51([math.log(0.5), math.log(0.3), math.log(0.2)], ON_HIGHEST)
    assert policy.loss(step(0.25))[0].item() == pytest.approx(-0.25 * math.log(0.3) - 0.75 * math.log(0.2))


class Uniforms(nn.Module):
    """Returns are uniform from 0 to 4 for the first action, and from 0 to 8 for the second."""

    def __init__(self):
        super().__init__()
        self.tops = nn.Parameter(torch.tensor([[4.0], [8.0]]))

    def forward(self, obs, tau):
        return self.tops * tau.expand(len(obs), -1)[:, None]


def test_iqn_regresses_each_drawn_quantile_on_the_best_actions_drawn_returns():
    policy, batch = IQNPolicy({"discount_factor": 0.5}, Uniforms()), step(1.0, tau=[[0.25]], next_tau=[[0.0, 0.75]])
    assert policy.inspect(batch)["q_values"].tolist() == [[2, 4]]
    assert policy.target(batch).tolist() == [[1, 4]]
    assert policy.loss(batch)[0].item() == (0 + 0.25 * 2.5) / 2


def test_iqns_network_gives_each_row_and_fraction_its_own_quantile():
    torch.manual_seed(0)
    network, obs, tau = IQN(3, 2, dueling=True), torch.randn(4, 3), torch.rand(4, 5)
    alone = [[network(obs[i : i + 1], tau[i : i + 1, j : j + 1])[0, :, 0] for j in range(5)] for i in range(4)]
    torch.testing.assert_close(network(obs, tau), torch.stack([torch.stack(row, 1) for row in alone]))


def test_truncation_drops_the_highest_of_the_pool_and_not_of_each_critic():
    assert truncated_quantiles(torch.tensor([[[1.0, 2.0], [5.0, 9.0]]]), 1).tolist() == [[1, 2]]


def test_tqcs_target_is_truncated_and_its_actor_sees_every_quantile():
    networks = nn.ModuleDict({"actor": Actor(), "critic": Fixed([[1.0, 2.0], [5.0, 9.0]])})
    policy = TQCPolicy({"discount_factor": 0.5, "learn": {"alpha": 2, "top_quantiles_to_drop": 1}}, networks)
    bonus = math.log(2 * math.pi)
    assert policy.target(rows()).ravel().tolist() == pytest.approx([1.5 + bonus / 2, 2 + bonus / 2, 1, 1])
    assert policy.actor_loss(Batch(rows()))[0].item() == pytest.approx(-4.25 - bonus)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (C51Policy, {"model": {"v_min": 10, "v_max": 10}}, "v_min should be below v_max"),
        (TQCPolicy, {"model": {"num_quantiles": 2}}, "top_quantiles_to_drop should be below"),
    ],
)
def test_settings_that_leave_nothing_to_learn_are_refused(kind, settings, message):
    with pytest.raises(UsageError, match=message):
        kind(settings)
