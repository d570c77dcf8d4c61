import math

import pytest
import torch
from torch import distributions
from torch.testing import assert_close

from rlpipe.functional import (
    clipped_surrogate_loss,
    expectile_loss,
    gaussian_log_density,
    huber_loss,
    quantile_huber_loss,
    squashed_gaussian,
    value_loss,
)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected", "gradient"),
    [(1.5, 2, -2.4, 0), (0.5, 2, -1, -1), (1.5, -2, 3, 3), (0.5, -2, 1.6, 0), (1.1, 2, -2.2, -2.2)],
)
def test_the_clipped_objective_is_the_pessimistic_one(ratio, advantage, expected, gradient):
    log_prob = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    loss, metrics = clipped_surrogate_loss(log_prob, torch.tensor([-1.0]), torch.tensor([advantage]), 0.2)
    assert loss.item() == pytest.approx(expected)
    assert torch.autograd.grad(loss, log_prob)[0].item() == pytest.approx(gradient)
    assert metrics["approx_kl"].item() == pytest.approx(ratio - 1 - math.log(ratio), abs=1e-6)
    assert metrics["clip_fraction"] == (ratio != 1.1)


def test_the_quantile_loss_weighs_each_side_of_an_error_by_its_quantile():
    # tau is 1/4 and 3/4. The errors are 0.5 and 3 for the first quantile, and -1.5 and 1 for the second.
    loss = quantile_huber_loss(torch.tensor([[0.0, 2.0]]), torch.tensor([[0.5, 3.0]]))
    assert loss.item() == (0.25 * 0.125 + 0.25 * 2.5) / 2 + (0.25 * 1 + 0.75 * 0.5) / 2


def test_the_squashed_density_is_that_of_a_transformed_normal():
    mean, log_std, noise = torch.randn(3, 20, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 0.7
    action, log_prob = squashed_gaussian(mean, log_std, noise)
    normal = distributions.Normal(mean, log_std.exp())
    assert_close(
        log_prob, distributions.TransformedDistribution(normal, distributions.TanhTransform()).log_prob(action).sum(1)
    )
    assert squashed_gaussian(mean + 100, log_std, noise)[1].isfinite().all()


def test_gaussian_densities_have_their_known_values():
    assert gaussian_log_density(torch.tensor([0.0, 2]), torch.tensor([0.0, 1])).tolist() == pytest.approx(
        [-0.918939, -3.918939]
    )
    action, log_prob = squashed_gaussian(*torch.tensor([[[0.5]], [[0.0]], [[0.5]]]))
    assert (action.item(), log_prob.item()) == pytest.approx((0.761594, -0.176377), abs=1e-6)


def test_the_huber_loss_turns_linear_at_1():
    assert huber_loss(torch.tensor([-3, 0.5, 1])).tolist() == [2.5, 0.125, 0.5]


def test_the_value_loss_is_half_the_mean_squared_error_and_never_broadcasts():
    assert value_loss(torch.tensor([1.0, 5]), torch.tensor([0.0, 2])).item() == 2.5
    with pytest.raises(ValueError, match=r"shape \[2, 1\] and target \[2\]"):
        value_loss(torch.zeros(2, 1), torch.zeros(2))


def test_the_expectile_loss_weighs_a_target_above_the_value_more():
    assert expectile_loss(torch.tensor([1.0, -1.0]), 0.7).tolist() == pytest.approx([0.7, 0.3])


def test_given_fractions_weigh_the_two_sides_of_each_quantile():
    loss = quantile_huber_loss(torch.zeros(2, 1), torch.tensor([[3.0], [-3.0]]), torch.full((2, 1), 0.9))
    assert loss.tolist() == pytest.approx([0.9 * 2.5, 0.1 * 2.5])
